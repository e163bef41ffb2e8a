"""Fine-tune a language model: python train.py --config configs/quickstart.yaml [key=value ...]

To follow one QLoRA step through the code, read in this order:

    minitune/training/run.py        what happens, from the config to the saved adapter
    minitune/training/source.py     building the model empty, then filling it
    minitune/training/loop.py       the training loop
    minitune/data/packing.py        examples -> one flat row of tokens (minitune/batch.py)
    minitune/training/objective.py  what is minimised
    minitune/models/decoder.py      embedding, blocks, head
    minitune/models/llama.py        one block
    minitune/layers/linear.py       a 4-bit matrix (nf4.py) plus an adapter (lora.py), forward and backward
    minitune/ops/attention.py       attention that stays inside each example
    minitune/ops/loss.py            the head and the loss, without a batch's logits
    kernels/                        the Triton kernels; each one's twin is in minitune/ops/
"""

import sys

from minitune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
