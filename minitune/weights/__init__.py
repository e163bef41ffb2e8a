"""Checkpoints in, tensor by tensor; adapters and models out."""
