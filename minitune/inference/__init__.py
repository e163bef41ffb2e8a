"""Using a trained model: what `minitune.load` returns, and the `generate` and `eval` commands."""
