"""`minitune train`: the training loop, and the evaluating, logging and saving around it. Read loop.py first."""
