"""Writing text a token at a time. Read sampler.py first, and then kv_cache.py and draw.py."""
