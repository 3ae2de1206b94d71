"""Creating a run folder: its lock, its records, and overwriting an earlier run."""
