"""What the families with experts share around their routers: the block, and the loss that keeps experts equally busy.

Routers left alone come to favour a few experts. The balance loss pushes back, in each example apart:

    a weight * the sum over experts of (how often it was chosen, per token) * (its mean score)

DeepSeek has one for each layer. Qwen and gpt-oss have one for the model, with both means taken over all its layers.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from minitune.batch import Batch
from minitune.layers.experts import RoutedExperts, RouterLinear
from minitune.models.block import Block
from minitune.models.context import BlockOutput, Context
from minitune.models.fields import Fields
from minitune.ops.backend import Backend
from minitune.ops.rmsnorm import add_and_norm


class ExpertBlock(Block):
    """A block whose MLP is a router and its experts. That takes the context, and returns a `BlockOutput`."""

    def forward(self, x: Tensor, context: Context) -> BlockOutput:  # type: ignore[override]
        x, normed = add_and_norm(x, None, self.input_layernorm)
        update = self.self_attn(normed, context)
        x, normed = add_and_norm(context.query_rows(x), update, self.post_attention_layernorm)
        del update
        y, *rest = self.mlp(normed, context)
        return BlockOutput(x + y, *rest)


@dataclass(frozen=True)
class Routing:
    """A softmax router's rules: each token gets its `per_token` best of the `experts`."""

    experts: int
    per_token: int
    normalize: bool = True  # the chosen weights add up to 1
    balance_alpha: float = 0.0

    @classmethod
    def read(cls, fields: Fields, per_token_key: str = "num_experts_per_tok", normalize: bool = True) -> Self:
        experts = fields.size("num_local_experts" if fields.values.get("num_local_experts") else "num_experts")
        per_token = fields.size(per_token_key)
        if per_token > experts:
            raise fields.refuse(per_token_key, f"no more than the {experts} experts")
        is_balanced = fields.get("output_router_logits", bool, False)  # as in transformers, which needs those for it
        alpha = max(fields.get("router_aux_loss_coef", float, 0.001), 0.0) if is_balanced else 0.0
        return cls(experts, per_token, normalize, alpha)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's experts and their weights, both [tokens, per_token], and all its scores."""
        scores = logits.softmax(dim=1)
        weights, chosen = scores.topk(self.per_token, dim=1)
        if self.normalize:
            weights = weights / weights.sum(dim=1, keepdim=True)
        return chosen, weights, scores

    def with_balance(self, y: Tensor, chosen: Tensor, scores: Tensor, context: Context, closes: int) -> BlockOutput:
        """Each layer hands its sums on to the next. The last `closes` them: that is how many layers they are over."""
        if not self.balance_alpha or context.kv_cache is not None:
            return BlockOutput(y)
        balance = Balance(context.batch)
        loads = balance.count(chosen, self.experts) + context.shared.get("expert loads", 0)
        scores = scores + context.shared.get("expert scores", 0)
        if not closes:
            return BlockOutput(y, shared={"expert loads": loads, "expert scores": scores})
        return BlockOutput(y, balance.loss(loads, scores, self.balance_alpha * self.experts / closes**2))


class SoftmaxExperts(nn.Module):
    """What takes the place of a block's MLP: a router, and the experts that it picks from."""

    def __init__(
        self,
        hidden: int,
        routing: Routing,
        experts: Iterable[nn.Module],
        closes: int,
        backend: Backend,
        router: str = "gate",
        bias: bool = False,
    ) -> None:
        """`router` is its name in checkpoints. `closes` is for the balance loss: see `Routing.with_balance`."""
        super().__init__()
        self.routing = routing
        self.closes = closes
        self.router_name = router
        self.add_module(router, RouterLinear(hidden, routing.experts, bias, backend))
        self.experts = RoutedExperts(experts)

    def forward(self, x: Tensor, context: Context) -> BlockOutput:
        router = getattr(self, self.router_name)
        chosen, weights, scores = self.routing.choose(router(x))
        y = self.experts(x, chosen, weights, context.group_sizes.setdefault(self, []))
        return self.routing.with_balance(y, chosen, scores, context, self.closes)


class Balance:
    """The balance loss of one batch."""

    def __init__(self, batch: Batch) -> None:
        has_every_token = batch.segments.key_index is None and batch.last_block_segments.query_index is None
        assert has_every_token
        self.n_branches = len(batch.branches)
        self.lengths = batch.segments.cu_seqlens_q.diff()
        self.group = batch.segments.group
        n_rows = sum(batch.segments.query_lengths)
        self.segment_of_row = batch.segments.own_tokens(torch.repeat_interleave(self.lengths, output_size=n_rows))

    def count(self, chosen: Tensor, n_experts: int) -> Tensor:
        """[segments, experts]: how often each segment chose each expert. The padding's are not counted."""
        cells = chosen.add(self.segment_of_row[:, None], alpha=n_experts).flatten()
        loads = chosen.new_zeros(len(self.lengths) * n_experts, dtype=torch.float32)
        loads.scatter_(0, cells, 1.0, reduce="add")  # whole numbers, so the order of adding does not matter
        loads = loads.view(-1, n_experts)
        loads[self.n_branches :].zero_()
        return self._over_the_group(loads)

    def loss(self, loads: Tensor, scores: Tensor, weight: float) -> Tensor:
        """Added up over the batch's branches. scores: [tokens, experts]."""
        # One division by the length makes a share of the load, and the other makes a mean of the scores' sum.
        weights = weight * loads / self.lengths[:, None] / self.lengths[:, None]
        return self._over_the_group(weights.index_select(0, self.segment_of_row).flatten() @ scores.flatten())

    def _over_the_group(self, x: Tensor) -> Tensor:
        """Under context parallelism, a rank has seen only its own tokens."""
        return x if self.group is None else self.group.add_up(x)
