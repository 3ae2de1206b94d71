"""Images in a pass: their features, their positions, and who sees whom."""
