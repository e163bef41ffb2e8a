"""How long a step takes under a layout, and the least memory that it needs, with no trace of that layout.

A pass costs something for the weights, and something for each token. Two short passes are traced to tell those apart.

    wide matmuls     FLOPs / the matmul rate, or their bytes / the bandwidth if that is longer
    on the device    that + all other bytes / the bandwidth
    on the host      launches x LAUNCH_SECONDS
    a pass           the longer of those two, since the host queues work ahead, + copies / the link's rate
"""

from collections.abc import Callable
from dataclasses import astuple, replace
from functools import cache, cached_property
from typing import NamedTuple

from minitune.batch import Batch
from minitune.data.packing import pack
from minitune.models.decoder import Decoder
from minitune.ops.offload import MLP_TOKENS
from minitune.planner.gpus import Rates
from minitune.planner.layout import Layout
from minitune.planner.timeline import Trace
from minitune.planner.work import WIDE, Work
from minitune.planner.workload import Workload, Workloads, shaped_like

SHORT, LONG = WIDE, 2 * WIDE  # tokens in the two passes
MOST_BRANCHES = 8  # in those
LAUNCH_SECONDS = 50e-6  # of Python and PyTorch: a block's time in benchmarks/host_time.py, over its launches
HOST_BANDWIDTH = 20e9  # bytes a second, for an optimizer on the CPU


class _PassWork(NamedTuple):
    """A pass's work, in the two parts that see different numbers of tokens."""

    in_blocks: Work
    outside: Work


class Estimator:
    """Estimates for one job on one kind of device."""

    def __init__(
        self, model: Decoder, workloads: Workloads, rates: Rates, trace: Callable[[Workload, bool], Trace]
    ) -> None:
        """`trace` takes a workload and whether to recompute. It neither shards nor offloads."""
        self.model = model
        self.layers = len(model.blocks)
        self.workloads = workloads
        self.group_size = workloads.shortcuts.context_parallel
        self.rates = rates
        self.trace = trace
        self.probe = cache(self._probe)
        self.work_of_probe = cache(self._work_of_probe)

    # Time.

    def seconds_a_step(self, layout: Layout) -> float:
        """The mean over the sampled steps."""
        steps = self.workloads.batches(layout.micro_tokens)
        seconds = 0.0
        for batch in (batch for step in steps for batch in step):
            seconds += self._seconds(self.work_of_pass(batch, layout))
            seconds += self._copying_seconds(layout, self.workloads.tokens_a_rank(batch))
        return seconds / len(steps) + self._update_seconds(layout)

    def work_of_pass(self, batch: Batch, layout: Layout) -> Work:
        n_tokens = self.workloads.tokens_a_rank(batch)
        work = self._extended(n_tokens).in_blocks
        if layout.recomputed:
            again = self._recomputing(work)
            # In chunks, the MLP runs thrice, and it is most of the work.
            in_chunks = layout.offload != "none" and n_tokens > MLP_TOKENS
            work += again * ((2 if in_chunks else 1) * layout.recomputed / self.layers)
        work += self._extended(len(batch.targets) // self.group_size).outside  # only supervised tokens reach the head
        return work + self.work_of_attention(batch, layout)

    def work_of_attention(self, batch: Batch, layout: Layout) -> Work:
        return Work(flops=attention_flops(self.model, batch, layout.recomputed) // self.group_size)

    def _seconds(self, work: Work) -> float:
        in_matmuls = max(work.flops / self.rates.flops, work.matmul_bytes / self.rates.bytes)
        on_device = in_matmuls + (work.bytes - work.matmul_bytes) / self.rates.bytes
        return max(on_device, work.launches * LAUNCH_SECONDS)

    def _copying_seconds(self, layout: Layout, n_tokens: int) -> float:
        """In one pass. They are counted in full, though they can run beside the compute."""
        ranks = self.workloads.world_size
        # Each block's weights come for forward and again for backward, and then its gradients leave.
        travelling = 2 * self.block_bytes + self.probe(LONG, False).at_rest["gradients"]
        between_devices = travelling * (ranks - 1) / ranks if layout.shard else 0
        with_host = travelling / ranks if layout.offload == "all" else 0
        if layout.offload != "none":
            with_host += 2 * layout.recomputed * n_tokens * self.token_bytes
        # Context parallelism sends q, k, v and attention's output, in each forward and each backward.
        spec = self.model.spec
        sent = n_tokens * 2 * (spec.heads + spec.kv_heads) * spec.head_dim * self.model.dtype.itemsize
        between_devices += sent * (2 * self.layers + layout.recomputed) * (self.group_size - 1) / self.group_size
        return between_devices / self.rates.link + with_host / self.rates.host_link

    def _update_seconds(self, layout: Layout) -> float:
        ranks = self.workloads.world_size
        probe = self.probe(LONG, False)
        work = probe.work_of_update()
        if layout.offload == "all":
            return work.bytes / ranks / HOST_BANDWIDTH
        if layout.shard:
            return self._seconds(replace(work, bytes=work.bytes / ranks))
        averaged = 2 * probe.at_rest["gradients"] * (ranks - 1) / ranks
        return self._seconds(work) + averaged / self.rates.link

    def _extended(self, n_tokens: int) -> _PassWork:
        """On the straight line through the two short passes."""
        along = (n_tokens - SHORT) / (LONG - SHORT)
        pairs = zip(self.work_of_probe(SHORT, False), self.work_of_probe(LONG, False), strict=True)
        return _PassWork(*(short + (long - short) * along for short, long in pairs))

    def _recomputing(self, work: Work) -> Work:
        """What recomputing every block adds to their `work`: the same share as in a short pass."""
        kept, recomputed = (astuple(self.work_of_probe(LONG, recompute).in_blocks) for recompute in (False, True))
        shares = (more / less - 1 if less else 0 for less, more in zip(kept, recomputed, strict=True))
        return Work(*(amount * share for amount, share in zip(astuple(work), shares, strict=True)))

    def _work_of_probe(self, n_tokens: int, recompute: bool) -> _PassWork:
        probe = self.probe(n_tokens, recompute)
        in_blocks = sum(probe.work_of_blocks(), Work())
        return _PassWork(in_blocks, probe.work_of_pass() - in_blocks)

    # Memory.

    def least_bytes(self, layout: Layout) -> float:
        """On the device: the weights, the optimizer, and what the blocks keep. It leaves out all temporaries."""
        probe = self.probe(LONG, False)
        at_rest = probe.at_rest
        workload = self.workloads.heaviest(layout.micro_tokens)[0]
        n_tokens = self.workloads.tokens_a_rank(workload.batch)

        shardable = at_rest["optimizer"] + (at_rest["gradients"] if workload.accumulates else 0)
        shardable += self.block_bytes
        if layout.offload == "all":
            shardable = 0
        elif layout.shard:
            shardable //= self.workloads.world_size

        # A real pass's last block may have fewer tokens. And a recomputed block keeps its all for a while.
        kept = probe.kept_by_blocks()[: self.layers - 1]
        kept_by_token = max(sum(kept[layout.recomputed :]), max(kept, default=0)) / LONG
        if layout.offload != "none" and layout.recomputed:
            return shardable + min(n_tokens, MLP_TOKENS) * kept_by_token
        inputs = max(layout.recomputed - 1, 0) * self.token_bytes
        return shardable + self._frozen_outside_blocks(layout) + n_tokens * (kept_by_token + inputs)

    def _frozen_outside_blocks(self, layout: Layout) -> int:
        if layout.offload != "none":
            return 0
        return sum(matrix.nbytes for matrix, _ in self.model.token_matrices().values() if not matrix.requires_grad)

    @cached_property
    def block_bytes(self) -> int:
        return sum(x.nbytes for block in self.model.blocks for x in (*block.parameters(), *block.buffers()))

    @property
    def token_bytes(self) -> int:
        return self.model.spec.hidden * self.model.dtype.itemsize

    def _probe(self, n_tokens: int, recompute: bool) -> Trace:
        n_tokens *= self.group_size
        packing = self.workloads.packing(n_tokens)
        example = self.workloads.sample.longest[0]
        if example.n_branches > MOST_BRANCHES:  # the objective may need a pair, but hardly so many
            example = example.branches[0]
        # When skipping, a branch's last token never enters the model.
        length = n_tokens // example.n_branches + packing.skip
        (batch,) = pack([shaped_like(example, length)], packing)
        return self.trace(Workload(batch, accumulates=True, held_out=None), recompute)


def attention_flops(model: Decoder, batch: Batch, recomputed: int) -> int:
    """A trace cannot see the offsets. Each pair of a query and a key has 2 products forward, and 4 backward."""
    pairs = 0
    for queries, keys in zip(batch.segments.query_lengths, batch.segments.key_lengths, strict=True):
        pairs += queries * (2 * keys - queries + 1) // 2
    spec = model.spec
    products = (6 * spec.layers + 2 * recomputed) * spec.attention_layers // spec.layers
    return 2 * pairs * spec.heads * spec.head_dim * products
