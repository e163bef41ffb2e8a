"""Tracing a loop over many experts by running three of them.

With equal shares of the tokens, every turn of the loop adds the same memory. So the peak is at one of its ends, and
only those run: the last expert, and the first two, since backward frees what they all share when it gets to the first.
In place of all the others, one node allocates what they would have left behind.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from minitune.layers.experts import RoutedExperts
from minitune.planner.memory_tracker import HOST, MemoryTracker

MOST_TRACED = 16  # a loop over no more experts than this is traced as it is
N_RUN = 3


def is_long_loop(module: nn.Module) -> bool:
    if type(module) is not RoutedExperts or len(module) <= MOST_TRACED or module.is_grouped:
        return False
    forms = {tuple((p.shape, p.requires_grad) for p in expert.parameters()) for expert in module}
    return len(forms) == 1


class FewExperts(RoutedExperts):
    """The first two experts, one that never runs and has the weights of all those between, and the last."""

    def __init__(self, experts: list[nn.Module], n_experts: int, tracker: MemoryTracker) -> None:
        super().__init__(experts)
        self.n_experts = n_experts
        self.tracker = tracker

    def _run_in_turn(self, rows: Tensor, sizes: list[int]) -> Tensor:
        first, second, between, last = self
        tracker = self.tracker
        n_between = self.n_experts - N_RUN
        share = math.ceil(len(rows) / self.n_experts)
        if len(rows) < N_RUN * share:
            share = 0
        first_rows, second_rows, rows_between, last_rows = rows.split([share, share, len(rows) - N_RUN * share, share])
        others = _Others(tracker, n_between, len(rows_between) / max(share, 1))

        outputs = [first(first_rows)]
        before = _bytes_on_device(tracker)
        others.start_measuring()
        outputs.append(second(second_rows))
        kept = _bytes_on_device(tracker) - before - outputs[-1].nbytes

        trained = [parameter for parameter in between.parameters() if parameter.requires_grad]
        outputs.append(_ExpertsBetween.apply(rows_between, others, n_between * max(kept, 0), *trained))
        outputs.append(last(last_rows))
        if outputs[-1].requires_grad:
            outputs[-1].register_hook(others.start_measuring)
        return torch.cat(outputs)


class _Others:
    """Counts the work of the experts that do not run, from that of one that does."""

    def __init__(self, tracker: MemoryTracker, n_experts: int, shares: float) -> None:
        """`shares` are their tokens, as a multiple of that one's."""
        self.tracker = tracker
        self.n_experts = n_experts
        self.shares = shares

    def start_measuring(self, *_: object) -> None:
        self.before = self.tracker.work

    def count(self) -> None:
        one = self.tracker.work - self.before
        self.tracker.work += replace(one * self.n_experts, flops=one.flops * self.shares)


class _ExpertsBetween(torch.autograd.Function):
    """Their outputs, what they keep for backward, and their gradients."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, others: _Others, kept_bytes: int, *trained: Tensor) -> Tensor:
        others.count()
        kept = rows.new_empty(0)  # recomputation needs one shape both times, and keeps nothing the first time
        others.tracker.book(kept.untyped_storage(), others.tracker.label, kept_bytes)
        ctx.save_for_backward(kept)
        ctx.others = others
        ctx.trained = trained
        return rows.new_empty(rows.shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        others = ctx.others
        others.count()
        (kept,) = ctx.saved_tensors
        others.tracker.book(kept.untyped_storage(), others.tracker.label, 0)  # each frees its own as it goes
        gradients = [torch.empty_like(parameter) if parameter.grad is None else None for parameter in ctx.trained]
        return dy.new_empty(dy.shape) if ctx.needs_input_grad[0] else None, None, None, *gradients


def _bytes_on_device(tracker: MemoryTracker) -> int:
    return tracker.live.total() - tracker.live[HOST]
