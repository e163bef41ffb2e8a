"""Fine-tune language models in pure PyTorch. `train.py` gives the order to read the code in."""

__version__ = "0.1.0"
