"""Another optimizer: Lion (Chen et al., 2023), which keeps one moment, and steps by a sign.

    python examples/lion.py quickstart train.lr=2e-4 [key=value ...]

Checkpoints store whatever is in `state`. An update that goes element by element works under FSDP as it is.
"""

import sys

import torch

import minitune


class Lion(torch.optim.Optimizer):
    """It is made as any fork's optimizer is: from the trained parameters and the `train` section."""

    def __init__(self, parameters: minitune.Parameters, config: minitune.TrainConfig) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": config.weight_decay})  # the loop sets lr

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                direction = state["momentum"].lerp(weight.grad, 0.1).sign()
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                state["momentum"].lerp_(weight.grad, 0.01)


if __name__ == "__main__":
    minitune.train(sys.argv[1], "output=runs/lion", *sys.argv[2:], optimizer=Lion)
