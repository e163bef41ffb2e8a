"""An edited layer: LoRA with a SiLU between its two matrices.

    python examples/edited_layer.py quickstart [key=value ...]

minitune sees that `LoRA.forward` has changed, says so, and runs it in place of its fused form. Editing
minitune/layers/lora.py does the same. The result is not linear, so it cannot be merged. It opens only with the edit.
"""

import sys

import torch.nn.functional as F
from torch import Tensor

import minitune


def nonlinear_forward(self: minitune.LoRA, x: Tensor) -> Tensor:
    x = F.dropout(x, self.dropout, self.training)
    low = F.silu(F.linear(x, self.A.to(x.dtype)))
    return self.scale * F.linear(low, self.B.to(x.dtype))


if __name__ == "__main__":
    minitune.LoRA.forward = nonlinear_forward
    run = minitune.train(sys.argv[1], "output=runs/edited-layer", *sys.argv[2:])
    print(minitune.load(run).evaluate())
