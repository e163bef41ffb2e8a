"""Fine-tune a language model: python train.py --config configs/quickstart.yaml [key=value ...]

docs/tour.md follows one example through the code. To read one QLoRA step whole, go in this order:

    minitune/runs/run.py        what happens, from the config to the saved adapter
    minitune/runs/job.py        what is checked and settled before the download
    minitune/weights/source.py     building the model empty, then filling it
    minitune/training/loop.py       the training loop
    minitune/batch.py               one flat row of tokens,
    minitune/data/packing.py        and how examples are laid into it
    minitune/training/objective.py  what is minimised
    minitune/models/decoder.py      embedding, blocks, head
    minitune/models/families/llama.py        one block
    minitune/layers/linear.py       a matrix plus an adapter, forward and backward
    minitune/layers/lora.py         the adapter
    minitune/ops/nf4.py             the matrix, in 4 bits
    minitune/ops/attention.py       attention that stays inside each example
    minitune/ops/loss.py            the head and the loss, without a batch's logits

The Triton kernels are in kernels/. Each one's twin, which says what it computes, is in minitune/ops/.
"""

import sys

from minitune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
