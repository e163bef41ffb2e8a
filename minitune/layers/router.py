"""The small linear layer that scores a token for each expert."""

from collections.abc import Mapping

from torch import Tensor

from minitune.layers.linear import Linear


class RouterLinear(Linear):
    """It works in fp32 and is never quantised, since near ties decide the choice. It has an adapter only if named."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


def without_routers(linears: Mapping[str, Linear]) -> dict[str, Linear]:
    return {name: linear for name, linear in linears.items() if not isinstance(linear, RouterLinear)}
