"""From a recipe to its parts, and the run folder."""
