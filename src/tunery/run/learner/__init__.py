"""The parts of `assemble`: loading the weights, choosing the backend and planning memory."""
