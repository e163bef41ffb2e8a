"""The same ops with hand-written backward passes, which save memory and can run as kernels. They change no result."""
