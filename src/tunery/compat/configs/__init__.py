"""Axolotl's and LLaMA-Factory's configs. Each tool has a table of keys, and code for those that combine."""
