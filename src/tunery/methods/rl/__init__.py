"""What the methods that learn from preferences and rewards share."""
