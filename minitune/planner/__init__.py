"""Before the download: tracing a step on tensors with no values, and choosing a layout that fits in memory."""
