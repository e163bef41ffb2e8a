"""Loss scaling, which only fp16 needs: it flushes numbers under 6e-8 to zero, and many gradients are smaller.

So the loss is multiplied by a large number before backward, and the fp32 gradients are divided by it
after. The best scale is the largest that does not overflow, and is found by trying. A step that
overflows is run again rather than skipped, so no example is lost.
"""

from collections.abc import Iterator

import torch


class LossScale:
    """The number that the loss is multiplied by. In bf16 and fp32 it is always 1."""

    START = 2.0**16
    CALM_STEPS = 1000  # with no overflow, after which a larger scale is tried

    def __init__(self, dtype: torch.dtype) -> None:
        self.active = dtype == torch.float16
        self.value = self.START if self.active else 1.0
        self.calm_steps = 0

    def attempts(self) -> Iterator[float]:
        """The scale, and then half as much each time that the caller asks again, down to 1."""
        yield self.value
        while self.value > 1:
            self.calm_steps = 0
            self.value /= 2
            yield self.value

    def count_calm_step(self) -> None:
        self.calm_steps += 1
        if self.active and self.calm_steps % self.CALM_STEPS == 0:
            self.value *= 2
