"""The recipe: typed settings that load without importing torch."""
