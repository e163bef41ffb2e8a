"""Fine-tune a language model: python train.py --config configs/quickstart.yaml [key=value ...]

These files are a whole QLoRA step, backward included, in the order to read them. docs/tour.md goes with them.
They start from a model that is set up: minitune/models/adapt.py has frozen it, put its blocks' linear layers in
4 bits, and given each an adapter. The embedding, the norms and the head stay dense. And they start from tokens:
minitune/data/chat.py has written each chat as prompts and completions.

The step
    minitune/run/loop.py              the training loop: `fit`, at the top
    minitune/trainer.py               its two calls: forward and backward, and the update
    minitune/batch.py                 an example is token ids, and a micro-batch is several, end to end
    minitune/data/packing.py          which go together, and how they are laid out
    minitune/training/objective.py    what is minimised
The model
    minitune/models/decoder.py        embedding, blocks, head
    minitune/models/block.py          one block: attention and an MLP
    minitune/ops/rmsnorm.py           the first op: see below for how to read one
    minitune/ops/swiglu.py            the MLP's activation
    minitune/ops/rope.py              positions
    minitune/ops/attention.py         attention that stays inside each example
    minitune/ops/loss.py              the head and the loss, without keeping the logits
What makes it QLoRA
    minitune/ops/nf4.py               a frozen matrix in 4 bits
    minitune/layers/lora.py           the adapter that is trained beside it. Leave `JoinedLoRA` until after the next.
    minitune/layers/linear.py         the two together, with a backward that keeps no dequantised matrix
The update
    minitune/training/optimizer.py    clipping, and AdamW

An op's file opens with its equations. There, dy is the gradient of the loss with respect to the output y, and
backward turns it into dx, with what forward has saved in `ctx`. Then come three forms, equal up to rounding:

    the reference      ordinary PyTorch, marked `@reference`. Autograd finds its gradient.
    the fused form     one autograd function, with a hand-written backward that keeps less in memory
    the fallbacks      that function's arithmetic. `backend.pick` swaps each for its Triton kernel on a GPU.

`backend.fuses` and `is_stock` choose the fused form, unless you have edited the reference or hooked its layer.
With train.debug=true every reference runs, so you can step through them. That takes far more memory.
"""

import sys

from minitune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
