"""Taking a model elsewhere, verified."""
