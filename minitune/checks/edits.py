"""Has someone changed the plain code? Then its fused form computes something else, and must give way.

Each op is run both ways on small random inputs, forward and backward. That is done in fp32 on the CPU, whatever
the run's device, so a change of one part in 10,000 shows. It takes a few hundredths of a second.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from minitune.batch import Segments
from minitune.checks.patches import find_patches
from minitune.errors import UserError
from minitune.layers.dora import DoRA
from minitune.layers.fused_linear import fused_linears
from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA
from minitune.layers.nf4 import NF4Weight
from minitune.layers.norm import RMSNorm
from minitune.layers.token_lora import HeadLoRA, TokenLoRA
from minitune.models import adapt
from minitune.models.decoder import Decoder
from minitune.ops.attention import attention
from minitune.ops.backend import SPLIT, TILED, Backend
from minitune.ops.convolution import causal_convolution
from minitune.ops.delta_rule import gated_delta_rule
from minitune.ops.fused.rmsnorm import FusedRMSNorm
from minitune.ops.loss import token_losses
from minitune.ops.rope import rope
from minitune.ops.row_tree import RowTree
from minitune.ops.swiglu import swiglu

TOLERANCE = 2e-5
MAGNITUDES = (1e-3, 1.0, 300.0)  # of the inputs, so that a changed epsilon or a clamp shows too
ALPHA = 12.0
PLAIN = Backend(plain=True)
FUSED = Backend(fast=frozenset([TILED, SPLIT]))
OP_OF_PATCHED = {"Linear": "linear", "LoRA": "lora", "NF4Weight": "nf4", "RMSNorm": "rmsnorm", "rmsnorm": "rmsnorm"}


@dataclass(frozen=True)
class Edits:
    """The ops whose plain code is no longer what their fused form computes."""

    ops: frozenset[str]
    in_model: frozenset[str]  # those that change a trained model's outputs, and not only how it is trained


@dataclass(frozen=True)
class _Trial:
    """The same computation in its two forms."""

    plain: Callable[[], Tensor]
    fused: Callable[[], Tensor]
    inputs: Sequence[Tensor] = ()  # whose gradients are compared
    training: bool = False


def find_edits() -> Edits:
    # A patch may act on what no trial has, such as one layer's width or a count of steps. So it always gives way.
    patched = {patch.owner or patch.attribute for patch in find_patches()}
    ops = {op for name, op in OP_OF_PATCHED.items() if name in patched}
    in_model = set()
    with _exact_on_cpu():
        for op, trials in TRIALS.items():
            same_outputs, same_training = _compare(trials)
            if not (same_outputs and same_training):
                ops.add(op)
            if not same_outputs and op != "cross_entropy":
                in_model.add(op)
    return Edits(frozenset(ops), frozenset(in_model))


def edits_in_model(backend: Backend) -> list[str]:
    """What to record with a model that runs on `backend`."""
    may_have_edits = backend.edited or backend.plain  # under train.debug, none have been looked for yet
    return sorted(find_edits().in_model) if may_have_edits else []


def require_edits(trained_with: Sequence[str], where: object) -> None:
    """What was trained with edited layers means something else without them."""
    missing = sorted(set(trained_with) - find_edits().in_model) if trained_with else []
    if missing:
        raise UserError(
            f"{where} was trained with an edited {' and '.join(missing)}, and this process has the usual code. "
            "Use it from the script or the checkout that has the edit."
        )


def refuse_unseen_edits(model: Decoder) -> None:
    """DoRA, and adapters on the embedding or the head, have code of their own, which an edit to these would miss."""
    loras = model.loras().values()
    bypassed = set()
    if any(isinstance(lora, DoRA | TokenLoRA) for lora in loras):
        bypassed.add("lora")
    if any(isinstance(lora, HeadLoRA) for lora in loras):
        bypassed.add("cross_entropy")
    unseen = sorted(bypassed & find_edits().ops) if bypassed else []
    if unseen:
        raise UserError(
            f"the plain code of {' and '.join(unseen)} has been edited, which has no effect on DoRA, or on an adapter "
            "of the embedding or the head. Undo the edit, or use plain LoRA."
        )


def _compare(trials: Callable[[], Iterator[_Trial]]) -> tuple[bool, bool]:
    """Whether the two forms agree outside training, and whether they do in training and in their gradients."""
    same_outputs = same_training = True
    torch.default_generator.manual_seed(0)
    try:
        for trial in trials():
            plain_output, *plain_gradients = _run(trial.plain, trial.inputs)
            fused_output, *fused_gradients = _run(trial.fused, trial.inputs)
            if trial.training:
                same_training &= _is_close(fused_output, plain_output)
            else:
                same_outputs &= _is_close(fused_output, plain_output)
            same_training &= all(map(_is_close, fused_gradients, plain_gradients))
    except Exception:  # an edit may assume a real model's sizes or attributes
        return False, False
    return same_outputs, same_training


def _run(function: Callable[[], Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]):  # both forms get the same dropout
        y = function()
    if not inputs:
        return [y]
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    return [y.detach(), *torch.autograd.grad(y, inputs, dy, materialize_grads=True)]


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= TOLERANCE * expected.norm())  # false for NaN


@contextmanager
def _exact_on_cpu() -> Iterator[None]:
    """Whatever modes the caller has set, and leaving its random numbers as they were."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # it may be set to round matmuls to 16 bits
    ):
        yield


def _random(*shape: int, magnitude: float = 1.0) -> Tensor:
    return (magnitude * torch.randn(shape)).requires_grad_()


def _randomize(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.data.normal_()


def _random_lora(inputs: int, outputs: int, rank: int = 4) -> LoRA:
    lora = adapt.LoRA(inputs, outputs, rank, ALPHA, 0.25)  # the class that `add_lora` uses
    lora.initialize(torch.Generator(), torch.device("cpu"))
    _randomize(lora)  # while B is zero, any adapter gives zero
    return lora


def _layer_inputs(layer: nn.Module, width: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """An input, and all that gets a gradient, at each magnitude, with the layer in each of its two modes."""
    for training in (False, True):
        layer.train(training)
        for magnitude in MAGNITUDES:
            x = _random(8, width, magnitude=magnitude)
            yield x, [x, *(p for p in layer.parameters() if p.requires_grad)]


def _linear_trials() -> Iterator[_Trial]:
    """The adapter is plain on both sides, so that an edit to it is not blamed on the layer."""

    def fused_but_for_the_adapter(linear: Linear, x: Tensor) -> Tensor:
        (y,) = fused_linears(x, [linear], [None])
        return y if linear.lora is None else y + linear.lora(x)

    trained = Linear(16, 24, True, PLAIN)
    quantized = Linear(16, 24, False, PLAIN)
    _randomize(trained)
    del quantized.weight
    quantized.weight = NF4Weight.quantize(torch.randn(24, 16))
    quantized.lora = _random_lora(16, 24)
    for linear in (trained, quantized):
        for x, inputs in _layer_inputs(linear, 16):
            yield _Trial(partial(linear, x), partial(fused_but_for_the_adapter, linear, x), inputs, linear.training)
    # The two forms share `matrix`, and would agree on an edit to it.
    trained.eval()
    yield _Trial(partial(trained.matrix, torch.float32), lambda: cast(Tensor, trained.weight))


def _lora_trials() -> Iterator[_Trial]:
    def fused(lora: LoRA, x: Tensor) -> Tensor:
        zero = Linear(lora.A.shape[1], len(lora.B), False, PLAIN)
        zero.weight = nn.Parameter(torch.zeros(zero.outputs, zero.inputs), requires_grad=False)
        return fused_linears(x, [zero], [lora])[0]

    def as_peft_reads_it(lora: LoRA, x: Tensor) -> Tensor:
        return ALPHA / len(lora.A) * (x @ lora.A.T @ lora.B.T)

    for inputs, outputs, rank in ((16, 24, 4), (160, 96, 64)):
        lora = _random_lora(inputs, outputs, rank)
        for x, trained in _layer_inputs(lora, inputs):
            yield _Trial(partial(lora, x), partial(fused, lora, x), trained, lora.training)
            if not lora.training:  # the two forms share `scale`, and would agree on an edit to it
                yield _Trial(partial(lora, x), partial(as_peft_reads_it, lora, x))


def _nf4_trials() -> Iterator[_Trial]:
    weight = NF4Weight.quantize(torch.randn(24, 16))
    yield _Trial(partial(weight.dequantize, torch.float32, PLAIN), partial(weight.dequantize, torch.float32, FUSED))


def _rmsnorm_trials() -> Iterator[_Trial]:
    norm = RMSNorm(16, 1e-5, PLAIN)
    _randomize(norm)
    for x, inputs in _layer_inputs(norm, 16):
        yield _Trial(partial(norm, x), partial(FusedRMSNorm.apply, x, norm.weight, 1e-5, FUSED), inputs, norm.training)


def _both_ways(op: Callable[..., Tensor], inputs: list[Tensor]) -> _Trial:
    return _Trial(partial(op, backend=PLAIN), partial(op, backend=FUSED), inputs)


def _rope_trials() -> Iterator[_Trial]:
    angles = 3 * torch.randn(8, 4)
    for magnitude in MAGNITUDES:
        x = _random(8, 2, 8, magnitude=magnitude)
        yield _both_ways(partial(rope, x, angles.cos(), angles.sin()), [x])


def _swiglu_trials() -> Iterator[_Trial]:
    for magnitude in MAGNITUDES:
        gate = _random(8, 16, magnitude=magnitude)
        up = _random(8, 16, magnitude=magnitude)
        yield _both_ways(partial(swiglu, gate, up), [gate, up])


def _attention_trials() -> Iterator[_Trial]:
    """Flash needs a GPU, so the fast paths for CPUs stand in for it: the split one, and with a window the tiled."""
    q = _random(12, 4, 8)
    k = _random(12, 2, 8)
    v = _random(12, 2, 8)
    for window in (None, 3):
        yield _both_ways(partial(attention, q, k, v, Segments.of([9, 3]), 0.5, window=window), [q, k, v])


def _loss_trials() -> Iterator[_Trial]:
    head = _random(20, 16)
    for magnitude in (0.2, 10.0):
        hidden = _random(8, 16, magnitude=magnitude)
        yield _both_ways(partial(token_losses, hidden, head, torch.arange(8)), [hidden, head])
        yield _both_ways(partial(token_losses, hidden, head, torch.arange(8), cap=3.0), [hidden, head])


def _convolution_trials() -> Iterator[_Trial]:
    x = _random(8, 4)
    weight = _random(4, 1, 4)
    yield _both_ways(partial(causal_convolution, x, weight, _branching_rows()), [x, weight])


def _delta_rule_trials() -> Iterator[_Trial]:
    def outputs(backend: Backend) -> Tensor:
        return gated_delta_rule(q, k, v, -g.sigmoid(), beta.sigmoid(), _branching_rows(), backend)[0]

    q, k, v = _random(8, 1, 4), _random(8, 1, 4, magnitude=0.5), _random(8, 2, 4)
    g, beta = _random(8, 2), _random(8, 2)
    yield _both_ways(outputs, [q, k, v, g, beta])


def _branching_rows() -> RowTree:
    return RowTree(Segments.of([5, 3], [5, 5]), 4, torch.device("cpu"))


TRIALS: dict[str, Callable[[], Iterator[_Trial]]] = {
    "linear": _linear_trials,
    "lora": _lora_trials,
    "nf4": _nf4_trials,
    "rmsnorm": _rmsnorm_trials,
    "rope": _rope_trials,
    "swiglu": _swiglu_trials,
    "attention": _attention_trials,
    "cross_entropy": _loss_trials,
    "convolution": _convolution_trials,
    "delta_rule": _delta_rule_trials,
}
