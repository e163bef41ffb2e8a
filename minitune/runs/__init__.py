"""What surrounds the training loop: setting a run up, its folder, checkpoints, metrics and plots."""
