"""Rows -> conversations -> tokens: mappings, chat templates and tokenizers."""
