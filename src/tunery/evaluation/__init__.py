"""Scoring a model on a set of examples."""
