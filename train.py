"""Fine-tune a language model: python train.py --config configs/quickstart.yaml [key=value ...]

To read one QLoRA step whole, go in this order. docs/tour.md has a diagram of it, a glossary, and snippets to run.

The step
    minitune/data/example.py          an example: token ids, some of them supervised
    minitune/training/loop.py         the training loop
    minitune/batch.py                 a micro-batch is one flat run of tokens,
    minitune/data/packing.py          and this lays examples into it
    minitune/training/objective.py    what is minimised
The model
    minitune/ops/backend.py           the three ways to run an op: read the top, and the class
    minitune/models/decoder.py        embedding, blocks, head: read the forward pass
    minitune/models/block.py          one block,
    minitune/models/context.py        and what it is told of the batch
    minitune/ops/attention.py         attention that stays inside each example
    minitune/ops/loss.py              the head and the loss
What makes it QLoRA
    minitune/layers/linear.py         a matrix, plus an adapter
    minitune/layers/lora.py           the adapter
    minitune/ops/nf4.py               the matrix, in 4 bits,
    minitune/layers/nf4.py            and the module that holds it
    minitune/layers/project.py        how a block calls its linear layers,
    minitune/layers/fused_linear.py   and their fused form, whose backward keeps no dequantised matrix
    minitune/models/adapt.py          which weights are frozen, quantised and adapted
The update, and the rest of a run
    minitune/training/schedule.py     each step's examples and learning rate
    minitune/training/optimizer.py    clipping, and AdamW
    minitune/runs/run.py              prepare, load, train, save

In minitune/ops/, read past whatever is imported from `fused`: it leads to a faster form of the plain code
beside it. With train.debug=true only the plain code runs, so you can step through it. That takes far more memory.
"""

import sys

from minitune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
