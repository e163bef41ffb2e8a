"""How a block adds to its residual and takes the next norm: `x, normed = add_and_norm(x, update, norm)`.

The fused form adds in the norm's kernel. Backward has an addition too, even with no update: x goes on both through the
norm and around it, so it gets two gradients.
"""

from torch import Tensor, nn

from minitune.layers.members import any_hooked
from minitune.layers.norm import RMSNorm
from minitune.ops.fused.rmsnorm import FusedAddRMSNorm


def add_and_norm(x: Tensor, update: Tensor | None, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """x + update, and its norm, by the fastest way that is known to give the same."""
    is_alike = update is None or (update.shape, update.dtype) == (x.shape, x.dtype)
    if type(norm) is RMSNorm and norm.backend.fuses("rmsnorm") and is_alike and not any_hooked([norm]):
        x, normed = FusedAddRMSNorm.apply(x, update, norm.weight, norm.eps, norm.backend)
        return x, normed

    if update is not None:
        x = x + update
    return x, norm(x)
