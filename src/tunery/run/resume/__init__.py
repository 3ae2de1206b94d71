"""What a resume or a fork may change in an existing run."""
