"""The modules that hold weights: NF4, LoRA, the linear layer that combines them, and the norm."""
