"""Learning from a chosen and a rejected answer, or from one that is rated good or bad."""
