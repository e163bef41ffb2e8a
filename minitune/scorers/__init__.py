"""Scoring the answers that a model writes, for evaluation and as GRPO's rewards."""
