"""Fine-tune a language model: python train.py --config configs/quickstart.yaml [key=value ...]

To read one QLoRA step whole, go in this order. docs/tour.md has a diagram of it, a glossary, and snippets to run.

The step
    minitune/runs/run.py              a run: prepare, load, train, save
    minitune/training/loop.py         the training loop
    minitune/batch.py                 a micro-batch is one flat row of tokens,
    minitune/data/packing.py          and this lays examples into it
    minitune/training/objective.py    what is minimised
The model
    minitune/models/decoder.py        embedding, blocks, head
    minitune/models/block.py          one block,
    minitune/models/context.py        and what it is told of the batch
    minitune/ops/attention.py         attention that stays inside each example
    minitune/ops/loss.py              the head and the loss
What makes it QLoRA
    minitune/layers/linear.py         a matrix, plus an adapter
    minitune/layers/lora.py           the adapter
    minitune/ops/nf4.py               the matrix, in 4 bits,
    minitune/layers/nf4.py            and the module that holds it
    minitune/models/adapt.py          which weights are frozen, quantised and adapted,
    minitune/weights/load.py          and how they get their values
    minitune/layers/project.py        how a block calls its linear layers
    minitune/layers/fused_linear.py   their backward, which keeps no dequantised matrix
The update
    minitune/training/optimizer.py    clipping, the learning rate, and AdamW

Where an op says `if backend.fuses(...)`, read past it: the plain code below is its definition. The faster forms are in
minitune/ops/fused/ and kernels/. With train.debug=true, only the plain code runs, so you can step through it.
"""

import sys

from minitune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
