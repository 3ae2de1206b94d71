"""Command lines written for the `transformers` example scripts and for TRL's SFT script."""
