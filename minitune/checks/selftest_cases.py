"""What the self-test runs: one case for each fast path.

A case returns the tensors to compare. It is run twice on the same inputs, with the path on and off.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from minitune.batch import Segments
from minitune.layers.flat_nf4 import FlatNF4
from minitune.layers.lora import join_adapters, split_gradients
from minitune.layers.stacks import stack_of
from minitune.ops import adamw8bit, fp8, onednn
from minitune.ops.attention import attention
from minitune.ops.backend import BF16_SCORES, CACHED, CASCADE, FLASH, GROUPED, ONEDNN, SINKS, Backend
from minitune.ops.delta_rule import gated_delta_rule
from minitune.ops.divergence import Predictions, fused_divergences
from minitune.ops.grouped_matmul import Stack, grouped_matmul, grouped_outer
from minitune.ops.loss import fused_token_losses
from minitune.ops.mxfp4 import as_nf4_parts
from minitune.ops.nf4 import NF4Weight, dequantize_into, quantize
from minitune.ops.rmsnorm import FusedAddRMSNorm, rmsnorm
from minitune.ops.rope import rope
from minitune.ops.swiglu import swiglu
from minitune.ops.token_tree import TokenTree
from minitune.sampling.kv_cache import KVCache
from minitune.sampling.passes import Running, decode_inputs, decode_pass
from minitune.sampling.prefixes import Prefix

ROWS = 48
ATTENTION_ROWS = 176


@dataclass(frozen=True)
class Widths:
    """The sizes to try. The defaults are those of Llama 3 8B."""

    hidden: int = 4096
    ffn: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocab: int = 128256
    rope: int = 128
    logit_cap: float | None = 30.0  # Gemma 4's
    state_shape: tuple[int, int] = (128, 128)  # of a head in Qwen3.5's delta rule


class Bench:
    """What a case runs on: a backend, and random inputs that are the same for every backend."""

    def __init__(self, backend: Backend, widths: Widths, device: torch.device, dtype: torch.dtype) -> None:
        self.backend = backend
        self.widths = widths
        self.device = device
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def forward_and_backward(self, op: Callable[..., Tensor], trained: list[Tensor], *rest: object) -> list[Tensor]:
        """The op's output, and the gradients of its first arguments."""
        for x in trained:
            x.requires_grad_()
        y = op(*trained, *rest, self.backend)
        gradients = torch.autograd.grad(y, trained, self.random(*y.shape, dtype=y.dtype))
        return [x.detach().float() for x in (y, *gradients)]


def _rmsnorm(bench: Bench) -> list[Tensor]:
    """A frozen weight and a trained one take different kernels, and so does a norm that adds to the residual."""

    def after_adding(x: Tensor, update: Tensor, weight: Tensor, backend: Backend) -> Tensor:
        return torch.cat(FusedAddRMSNorm.apply(x, update, weight, 1e-5, backend))

    width = bench.widths.hidden
    frozen = bench.forward_and_backward(rmsnorm, [bench.random(ROWS, width)], bench.random(width), 1e-5)
    x_and_weight = [bench.random(ROWS, width), bench.random(width, dtype=torch.float32)]
    trained = bench.forward_and_backward(rmsnorm, x_and_weight, 1e-5)
    x, update, weight = bench.random(ROWS, width), bench.random(ROWS, width), bench.random(width, dtype=torch.float32)
    added = bench.forward_and_backward(after_adding, [x, update], weight.to(x.dtype))
    return frozen + trained + added + bench.forward_and_backward(after_adding, [x, update, weight])


def _rope(bench: Bench) -> list[Tensor]:
    widths = bench.widths
    angles = 3 * bench.random(ROWS, widths.rope // 2, dtype=torch.float32)
    results = []
    for heads in (widths.heads, widths.kv_heads):
        x = bench.random(ROWS, heads, widths.rope)
        results += bench.forward_and_backward(rope, [x], angles.cos(), angles.sin())
    return results


def _swiglu(bench: Bench) -> list[Tensor]:
    gate = bench.random(ROWS, bench.widths.ffn)
    up = bench.random(ROWS, bench.widths.ffn)
    return bench.forward_and_backward(swiglu, [gate, up])


def _nf4(bench: Bench) -> list[Tensor]:
    """Two matrices at once, of which one is in MXFP4."""
    codes = torch.randint(256, (ROWS, 6, 17), generator=bench.generator, dtype=torch.uint8).to(bench.device)
    matrices = [quantize(bench.random(ROWS + 1, 192)), as_nf4_parts(codes[..., :16], 124 + codes[..., 16] % 6)]
    out = bench.random(2 * ROWS + 1, 192)  # so that an element left unwritten shows
    bench.backend.pick("nf4", dequantize_into)(matrices, [(ROWS + 1) * 192, ROWS * 192], out)
    return [part.float() for part in out.split(ROWS + 1)]


def _fp8(bench: Bench) -> list[Tensor]:
    """The scales are powers of two, so that no value lands on the other side of a tie."""
    x = bench.random(ROWS + 1, bench.widths.hidden)
    values = fp8.cast(x, fp8.VALUES, bench.backend, torch.tensor(2.0**-8, device=bench.device))
    gradients = fp8.cast(x.T, fp8.GRADIENTS, bench.backend, torch.tensor(2.0**-14, device=bench.device))
    return [values.codes.float(), gradients.codes.float()]


def _lora(bench: Bench) -> list[Tensor]:
    """The adapters of q, k and v, each with a rank and a scale of its own."""
    widths = bench.widths
    ranks, scales = (16, 8, 3), (2.0, 0.3, 1.0)
    outputs = [heads * widths.head_dim for heads in (widths.heads, widths.kv_heads, widths.kv_heads)]
    all_a = [bench.random(rank, widths.hidden, dtype=torch.float32) for rank in ranks]
    all_b = [bench.random(*shape, dtype=torch.float32) for shape in zip(outputs, ranks, strict=True)]
    joined = bench.backend.pick("lora", join_adapters)(all_a, all_b, scales, bench.dtype)

    gradients = [bench.random(*x.shape, dtype=torch.float32) for x in (*all_a, *all_b)]
    d_a, d_b = bench.random(*joined[0].shape), bench.random(*joined[1].T.shape)
    bench.backend.pick("lora", split_gradients)(d_a, d_b, gradients, scales, 3 * (True, False))
    return [x.float() for x in (*joined, *gradients)]


def _adamw8bit(bench: Bench) -> list[Tensor]:
    """One update of a matrix and of a vector, from a random state."""
    results = []
    for n_rows, width in ((8, bench.widths.hidden), (bench.widths.hidden, 1)):
        blocks = math.ceil(width / adamw8bit.BLOCK)
        random = partial(bench.random, n_rows, dtype=torch.float32)
        rows = adamw8bit.Rows(
            weight=random(width),
            grad=random(width),
            m_codes=(40 * random(width)).clamp(-127, 127).to(torch.int8),
            m_scale=random(blocks).abs(),
            v_codes=(150 + 40 * random(width)).clamp(50, 255).to(torch.uint8),
            v_scale=random(blocks).abs(),
        )
        bench.backend.pick("adamw8bit", adamw8bit.update)(rows, adamw8bit.Step.at(3, lr=1.0, weight_decay=0.1))
        # A moment near a tie may take either code. With the offset, a few such pass, and wrong codes do not.
        results += [rows.weight, rows.m_scale, rows.v_scale, rows.m_codes.float() + 1000, rows.v_codes.float() + 1000]
    return results


def _cross_entropy(bench: Bench) -> list[Tensor]:
    vocab = bench.widths.vocab
    hidden = bench.random(4, 16)
    head = bench.random(vocab, 16)
    targets = torch.tensor([0, 1, vocab // 2, vocab - 1], device=bench.device)
    results = []
    for cap in dict.fromkeys([None, bench.widths.logit_cap]):
        losses = partial(fused_token_losses, cap=cap)
        with torch.no_grad():
            results.append(losses(hidden, head, targets, bench.backend))
        results += bench.forward_and_backward(losses, [hidden, head], targets)
    return results


def _divergence(bench: Bench) -> list[Tensor]:
    vocab = bench.widths.vocab
    hidden, head = bench.random(4, 16), bench.random(vocab, 16) / 2
    teacher = Predictions(bench.random(4, 32), bench.random(vocab, 32) / 2, None)
    results = []
    for kind in ("forward_kl", "reverse_kl", "jsd"):
        losses = partial(fused_divergences, cap=bench.widths.logit_cap)
        with torch.no_grad():
            results.append(losses(hidden, head, teacher, kind, bench.backend))
        results += bench.forward_and_backward(losses, [hidden, head], teacher, kind)
    return results


def _delta_rule(bench: Bench) -> list[Tensor]:
    """Behind shared prefixes, with a state that fades slowly enough to reach them. Then from stored states."""

    def outputs(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, backend: Backend) -> Tensor:
        return gated_delta_rule(q, k, v, g, beta, tree, backend)[0]

    tree = TokenTree(Segments.of([137, 1, 23, 15], [137, 130 + 1, 5 + 23, 15]), 4, bench.device)
    key_width, value_width = bench.widths.state_shape
    q, k = (bench.random(ATTENTION_ROWS, 1, key_width) / key_width**0.5 for _ in range(2))
    v = bench.random(ATTENTION_ROWS, 2, value_width)
    g, beta = (bench.random(ATTENTION_ROWS, 2, dtype=torch.float32).sigmoid() for _ in range(2))
    g = -g / 50

    apart = TokenTree(Segments.of([137, 39], [137, 39]), 4, bench.device)
    firsts = bench.random(2, 2, key_width, value_width, dtype=torch.float32)
    read, lasts = gated_delta_rule(q, k, v, g, beta, apart, bench.backend, firsts)
    return [*bench.forward_and_backward(outputs, [q, k, v, g, beta]), read.float(), lasts]


def _onednn(bench: Bench) -> list[Tensor]:
    """With W packed and as it lies, for one row and for several that are some of a wider tensor's columns."""
    weight, bias = bench.random(ROWS + 1, bench.widths.hidden), bench.random(ROWS + 1)
    x = bench.random(ROWS, bench.widths.hidden + 3)[:, 3:]
    forms = [(weight, None), (onednn.pack(weight, bench.backend), bias)]
    return [onednn.linear(rows, *form, bench.backend).float() for form in forms for rows in (x[:1], x)]


@torch.no_grad()
def _cached_attention(bench: Bench) -> list[Tensor]:
    widths = bench.widths
    segments, n_rows = _decoding_step(bench.device)
    q = bench.random(len(segments.query_lengths), widths.heads, widths.head_dim)
    k, v = (bench.random(n_rows, widths.kv_heads, widths.head_dim) for _ in range(2))
    per_head = bench.random(widths.heads, dtype=torch.float32).abs()
    variants = [(None, None, None), (20, per_head / 8, None), (20, None, per_head)]  # a window, slopes and sinks
    return [attention(q, k, v, segments, widths.head_dim**-0.5, bench.backend, *one).float() for one in variants]


def _decoding_step(device: torch.device) -> tuple[Segments, int]:
    """A step of decoding, and how many rows its cache has. One slot is free, and two long prefixes are nested."""
    trunk = Prefix(np.arange(270), None)
    branch = Prefix(np.arange(275), trunk)
    cache = KVCache(5, 40, [trunk, branch], device)
    places = [(0, branch, 275), (1, None, 0), (3, trunk, 282), (4, branch, 300)]
    running = [Running(slot, prefix, slot, token=0, position=position) for slot, prefix, position in places]
    for sequence in running:
        cache.assign(sequence.slot, sequence.prefix)
    batch, _ = decode_pass(running, decode_inputs(running, cache), cache)
    return batch.segments, cache.n_rows


def _grouped(bench: Bench) -> list[Tensor]:
    """Every product of a projection: with dense and 4-bit weights, and with adapters. With few rows, and with many."""
    matmul = bench.backend.pick(GROUPED, grouped_matmul)
    outer = bench.backend.pick(GROUPED, grouped_outer)
    results = []
    for sizes, shapes in (((0, 137, 1, 0), [(144, 128), (16, 128), (144, 16)]), ((300, 3), [(144, 128)])):
        bounds = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=bench.device)
        for outputs, inputs in shapes:
            x, dy = bench.random(sum(sizes), inputs), bench.random(sum(sizes), outputs)
            matrices = bench.random(len(sizes), outputs, inputs, dtype=torch.float32)
            stacks: list[Stack] = [matrices]
            if min(outputs, inputs) > 16:  # it is no adapter
                packed = [FlatNF4.of(NF4Weight.quantize(matrix)) for matrix in matrices]
                stacks += [matrices.to(bench.dtype), stack_of(packed, len(sizes))]
            for stack in stacks:
                y, dx = 8 * dy, 8 * x
                matmul(x, y, stack, bounds, True, 0.5, True)
                matmul(dy, dx, stack, bounds, False, 1.0, False)
                results += [y.float(), dx.float()]
            gradients = matrices.clone()
            outer(dy, x, gradients, bounds, 0.5)
            results.append(gradients)
    return results


def _sinks(bench: Bench) -> list[Tensor]:
    widths = bench.widths
    q = bench.random(ATTENTION_ROWS, widths.heads, widths.head_dim)
    k, v = (bench.random(ATTENTION_ROWS, widths.kv_heads, widths.head_dim) for _ in range(2))
    sinks = 2 + bench.random(widths.heads, dtype=torch.float32)

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, segments: Segments, window: int, way: Backend) -> Tensor:
        return attention(q, k, v, segments.to(bench.device), widths.head_dim**-0.5, way, window, sinks=sinks)

    results = []
    for window in (ATTENTION_ROWS, 20):
        for segments in _training_segments():
            results += bench.forward_and_backward(attend, [q, k, v, sinks], segments, window)
        for segments in _decoding_segments():
            new_queries = q[: len(segments.query_lengths)]
            with torch.no_grad():
                results.append(attend(new_queries, k, v, sinks, segments, window, bench.backend).float())
    return results


def _attention(bench: Bench, kinds: tuple[str, ...]) -> list[Tensor]:
    """Every shape of segment that a run makes, each with a result of its own, so that none hides in another's."""
    widths = bench.widths
    scale = widths.head_dim**-0.5
    q = bench.random(ATTENTION_ROWS, widths.heads, widths.head_dim)
    k = bench.random(ATTENTION_ROWS, widths.kv_heads, widths.head_dim)  # grouped, if the model's heads are
    v = bench.random(*k.shape)
    narrower_v = bench.random(ATTENTION_ROWS, widths.kv_heads, widths.head_dim // 2)  # as in DeepSeek's models
    slopes = bench.random(widths.heads, dtype=torch.float32).abs() / 8

    variants: dict[str, tuple[Tensor, int | None, Tensor | None]] = {  # the values, the window and ALiBi's slopes
        "usual": (v, None, None),
        "window": (v, 20, None),
        "narrow values": (narrower_v, None, None),
        "ALiBi": (v, None, slopes),
    }
    results = []
    for kind in kinds:
        values, window, alibi = variants[kind]
        attend = partial(attention, window=window, slopes=alibi)
        for segments in _training_segments():
            results += bench.forward_and_backward(attend, [q, k, values], segments.to(bench.device), scale)
        for segments in _decoding_segments():
            new_queries = q[: len(segments.query_lengths)]
            with torch.no_grad():
                results.append(attend(new_queries, k, values, segments.to(bench.device), scale, bench.backend).float())
    return results


def _training_segments() -> list[Segments]:
    """Three examples, and 15 rows of padding. minitune/batch.py explains the shapes."""
    rows = torch.arange(ATTENTION_ROWS)
    lengths = [137, 1, 23, 15]

    # The second and third examples begin with 5 and with 130 of the first one's rows.
    shared_lengths = [137, 5 + 1, 130 + 23, 15]
    key_index = torch.cat([rows[:137], rows[:5], rows[137:138], rows[:130], rows[138:]])

    # In the last block, only each segment's last rows are queries.
    last_lengths = [40, 1, 9, 1]
    query_index = torch.cat([rows[97:137], rows[137:138], rows[152:161], rows[175:]])
    last_rows = torch.tensor(lengths).cumsum(dim=0) - 1  # and only one, if every answer is one token
    return [
        Segments.of(lengths),
        Segments.of(lengths, shared_lengths, key_index),
        Segments.of(last_lengths, lengths, None, query_index),
        Segments.of(last_lengths, shared_lengths, key_index, query_index),
        Segments.of([1, 1, 1, 1], lengths, None, last_rows),
    ]


def _decoding_segments() -> list[Segments]:
    """One query against many keys, for which flash has kernels of its own: one answer, two, and a first token."""
    rows = torch.arange(ATTENTION_ROWS)
    key_index = torch.cat([rows[:140], rows[170::2], rows[140:170], rows[171::2]])
    return [
        Segments.of([1], [ATTENTION_ROWS]),
        Segments.of([1, 1], [143, 33], key_index),
        Segments.of([1], [1], rows[:1]),
    ]


CASES: dict[str, Callable[[Bench], list[Tensor]]] = {
    "rmsnorm": _rmsnorm,
    "rope": _rope,
    "swiglu": _swiglu,
    "nf4": _nf4,
    GROUPED: _grouped,
    "fp8": _fp8,
    "lora": _lora,
    "adamw8bit": _adamw8bit,
    "cross_entropy": _cross_entropy,
    "divergence": _divergence,
    "delta_rule": _delta_rule,
    CACHED: _cached_attention,
    CASCADE: _cached_attention,
    ONEDNN: _onednn,
    SINKS: _sinks,
    FLASH: partial(_attention, kinds=("usual", "window", "narrow values")),
    BF16_SCORES: partial(_attention, kinds=("usual", "window", "narrow values", "ALiBi")),
}
