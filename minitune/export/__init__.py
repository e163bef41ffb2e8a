"""A trained model -> files that other programs serve: a merged Hugging Face folder, or a GGUF."""
