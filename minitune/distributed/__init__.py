"""Several devices: starting a process for each, how they talk, and FSDP. A run on one device needs none of it."""
