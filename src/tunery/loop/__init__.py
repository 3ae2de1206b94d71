"""The one training loop, and how it executes a step."""
