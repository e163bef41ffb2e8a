"""Each op in one file: its reference in ordinary PyTorch, and then its fused form. backend.py chooses between them."""
