"""Each operation in a few lines of ordinary PyTorch, which define it. Faster ways to run them are in `fused/`."""
