"""Fine-tune a language model: python train.py --config configs/quickstart.yaml [key=value ...]

These files are a whole QLoRA step, backward included, in the order to read them. docs/tour.md goes with them.

The step
    minitune/run/loop.py              the training loop: `fit`, at the top
    minitune/trainer.py               its two calls: forward and backward, and the update
    minitune/batch.py                 an example is token ids, and a micro-batch is several, end to end
    minitune/data/packing.py          which go together, and how they are laid out
    minitune/training/objective.py    what is minimised
The model
    minitune/models/decoder.py        embedding, blocks, head
    minitune/models/block.py          one block: attention and an MLP
    minitune/ops/rmsnorm.py           an op is a reference, and a fused form with a hand-written backward
    minitune/ops/swiglu.py            the MLP's activation
    minitune/ops/rope.py              positions
    minitune/ops/attention.py         attention that stays inside each example
    minitune/ops/loss.py              the head and the loss, without keeping the logits
What makes it QLoRA
    minitune/ops/nf4.py               a frozen matrix in 4 bits
    minitune/layers/lora.py           the adapter that is trained beside it
    minitune/layers/linear.py         the two together, with a backward that keeps no dequantised matrix
The update
    minitune/training/optimizer.py    clipping, and AdamW

By default the fused forms run. Edit a reference, or put a hook on a layer, and that runs in place of its fused form.
With train.debug=true every reference runs, so you can step through them. That takes far more memory.
"""

import sys

from minitune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
