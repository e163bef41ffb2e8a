"""Checkpoints in, adapters and models out. `source.py` is the way in."""
