"""Writing text a token at a time: the KV cache and the sampler."""
