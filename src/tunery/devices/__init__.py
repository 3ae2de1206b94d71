"""Placement, precision and collectives."""
