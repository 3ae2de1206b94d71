"""What `tunery eval` and `tunery predict` read and write."""
