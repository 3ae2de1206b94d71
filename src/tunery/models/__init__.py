"""Loading, LoRA and the fast path."""
