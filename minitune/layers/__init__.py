"""The modules that hold weights: the linear layer, its NF4 weight and its LoRA adapter, and the norms."""
