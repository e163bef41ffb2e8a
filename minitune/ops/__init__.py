"""Each operation in plain PyTorch (its twin), and the choice of a faster way to run it."""
