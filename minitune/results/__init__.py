"""What to do with a run, or any model: try it, score it, export it."""
