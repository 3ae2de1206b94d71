"""What is learned: each method is a feed and an objective."""
