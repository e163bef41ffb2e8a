"""Files, the hub and signals: plumbing that knows nothing of models."""
