"""The modules that hold weights. Read linear.py and lora.py first: the rest are for some families, or for speed."""
