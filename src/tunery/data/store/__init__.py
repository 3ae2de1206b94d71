"""Examples on disk: the cache, the row counts, and the order of steps."""
