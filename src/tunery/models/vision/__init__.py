"""Images in a batch: their features, positions and attention mask."""
