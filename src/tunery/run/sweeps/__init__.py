"""A sweep: its runs checked before the first starts, and ranked."""
