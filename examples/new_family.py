"""A new family: Arcee's AFM, which is a Llama whose MLP has a squared ReLU and no gate.

    python examples/new_family.py quickstart model.name=FOLDER [key=value ...]      # its model_type is arcee

NF4, LoRA, packing, FSDP, the plan, generation and export need nothing more.
"""

import sys

from torch import Tensor, nn

import minitune


class SquaredReLUMLP(nn.Module):
    """Its layers have the names that they have in the checkpoint."""

    def __init__(self, spec: minitune.LlamaSpec, backend: minitune.Backend) -> None:
        super().__init__()
        self.up_proj = minitune.Linear(spec.hidden, spec.ffn, spec.mlp_bias, backend)
        self.down_proj = minitune.Linear(spec.ffn, spec.hidden, spec.mlp_bias, backend)

    def forward(self, x: Tensor) -> Tensor:
        (wide,) = minitune.project(x, [self.up_proj])
        (output,) = minitune.project(wide.relu().square(), [self.down_proj])
        return output


class ArceeSpec(minitune.LlamaSpec):
    """Llama's config.json and Llama's block, with another MLP."""

    activations = ("relu2",)

    def make_mlp(self, index: int, backend: minitune.Backend) -> nn.Module:
        return SquaredReLUMLP(self, backend)


if __name__ == "__main__":
    minitune.register_family("arcee", ArceeSpec)
    run = minitune.train(sys.argv[1], "output=runs/new-family", *sys.argv[2:])
    minitune.load(run).export(run / "merged", overwrite=True)
