"""LoRA+ (Hayou et al., 2024): B, which starts at zero, learns faster than A.

    python examples/lora_plus.py quickstart train.lr=2e-4 [key=value ...]

The first group gets `train.lr`, and the others keep their ratio to it through the whole schedule.
"""

import sys

import torch

import minitune

RATIO = 16


def lora_plus(parameters: minitune.Parameters, config: minitune.TrainConfig) -> torch.optim.Optimizer:
    b_matrices = [parameter for name, parameter in parameters.named.items() if name.endswith(".lora.B")]
    the_rest = [parameter for name, parameter in parameters.named.items() if not name.endswith(".lora.B")]
    groups = [{"params": the_rest, "lr": 1}, {"params": b_matrices, "lr": RATIO}]
    return torch.optim.AdamW(groups, weight_decay=config.weight_decay)


if __name__ == "__main__":
    minitune.train(sys.argv[1], "output=runs/lora-plus", *sys.argv[2:], optimizer=lora_plus)
