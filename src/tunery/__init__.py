"""Fine-tune Hugging Face language models."""
