"""The parts of a `Trainer`. Read objective.py and optimizer.py first."""
