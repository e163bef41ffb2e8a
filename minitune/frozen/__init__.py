"""Models that a run uses and does not train: a teacher, and reward models."""
