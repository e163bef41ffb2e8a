"""A run on the disk: its files and checkpoints, opening it again, and bringing an older format forward."""
