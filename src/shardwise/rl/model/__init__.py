"""A Hugging Face causal language model: its files, and an empty instance of it."""
