"""Images in the decoder. Their features take the place of their tokens' embeddings. Some families do more:

Qwen        M-RoPE: in an image that begins at position p, the token in row i and column j is at (p, p + i, p + j)
Qwen3-VL    deepstack: further features are added after each of the first blocks
Gemma       an image's tokens attend to each other both ways
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from minitune.batch import Batch, Segments
from minitune.device import to_device
from minitune.models.rotary import Rotary
from minitune.models.vision.block import Vision, attend_to_all


class Images(Protocol):
    """What the decoder may ask about the ids in a batch. See minitune/weights/image_features.py."""

    @property
    def vision(self) -> Vision: ...

    def runs_in(self, tokens: Any) -> Sequence[Any]:
        """Each has `image`, `start`, `first` and `length`, as in minitune/data/images/table.py."""

    def grid(self, image: Any) -> tuple[int, int] | None: ...

    def features(self, image: Any, trunk: nn.Module, like: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class PlacedImages:
    """A batch's images, for one pass."""

    images: Images
    batch: Batch
    runs: Sequence[Any]
    rows: Tensor  # [image tokens] where each is in the batch
    features: Sequence[Tensor]  # each [image tokens, hidden]: the embeddings, and then deepstack's

    @classmethod
    def of(cls, batch: Batch, images: Images, trunk: nn.Module, x: Tensor) -> "PlacedImages":
        runs = images.runs_in(batch.image_ids)
        whole = {image: images.features(image, trunk, x) for image in dict.fromkeys(run.image for run in runs)}
        features = torch.cat([whole[run.image][run.first : run.first + run.length] for run in runs])
        rows = np.concatenate([run.start + np.arange(run.length) for run in runs])
        return cls(images, batch, runs, to_device(torch.from_numpy(rows), x.device), features.split(x.shape[1], dim=1))

    def put_into(self, x: Tensor) -> Tensor:
        return x.index_copy(0, self.rows, self.features[0])

    def add_deepstack(self, block: int, x: Tensor, segments: Segments) -> Tensor:
        """x is that block's output, for the queries of `segments`."""
        if block + 1 >= len(self.features):
            return x
        added = x.new_zeros(len(self.batch.tokens), x.shape[1]).index_copy_(0, self.rows, self.features[block + 1])
        return x + segments.select_queries(added)

    def angles(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        positions = self.batch.positions
        axes = self.images.vision.rope_axes(rotary.width // 2)
        if axes is None:
            return rotary.tables(positions)

        # `positions` count up through an image's first max(rows, columns) tokens, and then stand still.
        offsets = np.zeros((len(positions), 3), dtype=np.int64)
        for run in self.runs:
            rows, columns = self.images.grid(run.image) or (1, 1)
            own = run.first + np.arange(run.length)
            in_grid = np.stack([np.zeros_like(own), own // columns, own % columns], axis=1)
            offsets[run.start : run.start + run.length] = in_grid - np.minimum(own, max(rows, columns))[:, None]
        on_axes = positions[:, None] + to_device(torch.from_numpy(offsets), positions.device)
        return rotary.tables(on_axes.index_select(1, to_device(axes, positions.device)))

    def attend_both_ways(
        self, causal: Tensor, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None
    ) -> Tensor:
        """`causal` is what `attention` gave for these. Each image's rows are found again, with all its keys in view."""
        if not self.images.vision.sees_whole_image(window):
            return causal
        token_ends = list(accumulate(self.batch.segments.query_lengths))
        query_ends = list(accumulate(segments.query_lengths))  # in the last block, there are fewer
        key_ends = list(accumulate(segments.key_lengths))
        out = causal.clone()
        for run in self.runs:
            # A segment's tokens, its queries and its keys end together. So all are counted from there.
            segment = bisect_right(token_ends, run.start)
            from_end = token_ends[segment] - run.start
            if from_end > segments.query_lengths[segment]:  # no loss reads it
                continue
            n_before = min(segments.key_lengths[segment] - from_end, window or segments.key_lengths[segment])
            own_key = key_ends[segment] - from_end
            keys = torch.arange(own_key - n_before, own_key + run.length, device=q.device)
            distances = keys[n_before:, None] - keys
            if segments.key_index is not None:
                keys = segments.key_index[keys]

            own = q[run.start : run.start + run.length]
            first_row = query_ends[segment] - from_end
            mask = distances < window if window else None
            out[first_row : first_row + run.length] = attend_to_all(own, k[keys], v[keys], scale, mask)
        return out
