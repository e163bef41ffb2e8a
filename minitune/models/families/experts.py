"""DeepSeek's mixture of experts: many small MLPs, of which a router picks a few for each token.

    y = shared(x) + the sum, over the chosen experts i, of weight_i expert_i(x)

    DeepSeekMoE   scores = softmax(x W^T). The best k are chosen, and their scores are their weights.
    V2            the same, but only from the few groups of experts whose best score is highest
    V3            scores = sigmoid(x W^T). A bias steers the choice and never enters the weights,
                  and a group is judged by its best two.

Each layer has a balance loss (routing.py), which is alpha if its experts are equally busy.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from minitune.batch import Batch
from minitune.layers.experts import RoutedExperts
from minitune.models.block import MLP
from minitune.models.context import BlockOutput, Context
from minitune.models.families.routing import Balance
from minitune.models.fields import Fields
from minitune.ops.backend import Backend


@dataclass(frozen=True)
class ExpertSpec:
    """The sizes of a layer of experts, and its router's rules."""

    routed: int
    shared: int
    per_token: int
    ffn: int
    groups: int
    chosen_groups: int
    sigmoid: bool  # V3's router, with its selection bias
    normalize: bool  # the chosen weights add up to 1
    scale: float
    balance_alpha: float

    @classmethod
    def read(cls, fields: Fields) -> Self:
        v3 = fields.get("model_type", str) == "deepseek_v3"
        fields.require("scoring_func", "sigmoid" if v3 else "softmax")
        methods = ["noaux_tc"] if v3 else ["greedy", "gready", "group_limited_greedy"]
        fields.require("topk_method", *methods)
        routed = fields.size("n_routed_experts")
        per_token = fields.size("num_experts_per_tok")
        grouped = v3 or fields.values.get("topk_method") == "group_limited_greedy"
        groups = fields.size("n_group") if grouped else 1
        chosen_groups = fields.size("topk_group") if grouped else 1
        if routed % groups or chosen_groups > groups:
            raise fields.refuse("n_group", "a divisor of n_routed_experts, and at least topk_group")
        if per_token > chosen_groups * routed // groups:
            raise fields.refuse("num_experts_per_tok", "no more than the experts that can be chosen")
        # Before V3, DeepSeek's code either normalises the weights or scales them, and never both.
        normalize = fields.get("norm_topk_prob", bool, v3) and (v3 or per_token > 1)
        scale = 1.0
        if v3 or not normalize:
            scale = fields.positive("routed_scaling_factor", 2.5 if v3 else 1.0)
        return cls(
            routed=routed,
            shared=fields.count("n_shared_experts"),
            per_token=per_token,
            ffn=fields.size("moe_intermediate_size"),
            groups=groups,
            chosen_groups=chosen_groups,
            sigmoid=v3,
            normalize=normalize,
            scale=scale,
            balance_alpha=max(fields.get("aux_loss_alpha", float, 0.0), 0.0),
        )


class Router(nn.Module):
    """Chooses each token's experts.

    It is not a `Linear`, so it is never quantised or adapted. It works in fp32, since near ties decide the choice.
    """

    e_score_correction_bias: Tensor | None

    def __init__(self, hidden: int, spec: ExpertSpec) -> None:
        super().__init__()
        self.spec = spec
        self.weight = nn.Parameter(torch.empty(spec.routed, hidden))
        # A buffer, so that it stays frozen and fp32 in every mode.
        self.register_buffer("e_score_correction_bias", torch.empty(spec.routed) if spec.sigmoid else None)

    def forward(self, x: Tensor, batch: Batch | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each token's experts and their weights, both [tokens, per_token], and the balance loss of a `batch`."""
        spec = self.spec
        logits = x.float() @ self.weight.float().T
        scores = logits.sigmoid() if spec.sigmoid else logits.softmax(dim=1)  # [tokens, experts]
        chosen = self._choose(scores.detach())
        weights = scores.gather(1, chosen)
        if spec.normalize:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        if spec.scale != 1:
            weights = spec.scale * weights
        loss = self._balance_loss(scores, chosen, batch) if batch and spec.balance_alpha else None
        return chosen, weights, loss

    def _choose(self, scores: Tensor) -> Tensor:
        spec = self.spec
        if self.e_score_correction_bias is not None:
            scores = scores + self.e_score_correction_bias
        if spec.chosen_groups < spec.groups:
            groups = scores.unflatten(1, (spec.groups, -1))  # [tokens, groups, experts in a group]
            n_judged = min(2 if spec.sigmoid else 1, groups.shape[2])
            group_scores = groups.topk(n_judged, dim=2).values.sum(dim=2)
            best_groups = group_scores.topk(spec.chosen_groups, dim=1).indices
            mask = torch.full_like(group_scores, -torch.inf).scatter_(1, best_groups, 0.0)
            scores = (groups + mask[..., None]).flatten(1)
        return scores.topk(spec.per_token, dim=1).indices

    def _balance_loss(self, scores: Tensor, chosen: Tensor, batch: Batch) -> Tensor:
        spec = self.spec
        if spec.sigmoid:  # V3's paper counts the choices that the scores alone would make
            chosen = scores.topk(spec.per_token, dim=1).indices
            scores = scores / scores.sum(dim=1, keepdim=True)
        balance = Balance(batch)
        loads = balance.count(chosen, spec.routed)
        return balance.loss(loads, scores, spec.balance_alpha * spec.routed / spec.per_token)


class Experts(nn.Module):
    """What takes the place of a block's MLP: a router, the experts that it picks from, and shared ones."""

    def __init__(self, hidden: int, spec: ExpertSpec, backend: Backend) -> None:
        super().__init__()
        self.gate = Router(hidden, spec)
        self.experts = RoutedExperts(MLP(hidden, spec.ffn, False, backend) for _ in range(spec.routed))
        self.shared_experts = MLP(hidden, spec.shared * spec.ffn, False, backend) if spec.shared else None

    def forward(self, x: Tensor, context: Context) -> BlockOutput:
        is_generating = context.kv_cache is not None
        chosen, weights, loss = self.gate(x, None if is_generating else context.batch)
        y = self.experts(x, chosen, weights, context.group_sizes.setdefault(self, []))
        if self.shared_experts is not None:
            y = y + self.shared_experts(x)
        return BlockOutput(y, loss)
