"""Writing models and training state to disk, and reading them back."""
