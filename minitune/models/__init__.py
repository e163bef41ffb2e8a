"""The shared decoder and its standard block. What sets one architecture apart is in `families/`."""
