"""The training loop, and what it is made of: the objective, the optimizer and the schedule."""
