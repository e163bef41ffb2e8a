"""Does an edit change what the model computes? Then its weights mean something else without that edit.

A log line does not, and neither does another gradient or another loss. So each op that is edited, and no other, is
run against its fused form on a few small inputs, in fp32 on the CPU. So is the code between the ops, as a tiny Llama.
What differs is recorded with the run.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.batch import Example, Segments
from minitune.checks.patches import find_patches
from minitune.data.packing import Packing, pack
from minitune.device import seeded
from minitune.errors import UserError
from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA
from minitune.models import adapt
from minitune.models.block import MLP
from minitune.models.decoder import Decoder
from minitune.models.families.llama import LlamaSpec
from minitune.models.fields import Fields
from minitune.ops.attention import Scoring, TiledAttention, attention
from minitune.ops.backend import Backend
from minitune.ops.convolution import causal_convolution, convolve_neighbours
from minitune.ops.delta_rule import chunked_delta_rule, gated_delta_rule
from minitune.ops.edits import edited_ops
from minitune.ops.nf4 import NF4Weight, dequantize_into
from minitune.ops.rmsnorm import RMSNorm, rmsnorm_forward
from minitune.ops.rope import rope, rotate
from minitune.ops.swiglu import swiglu, swiglu_forward
from minitune.ops.token_tree import TokenTree

TOLERANCE = 2e-5
MAGNITUDES = (1e-3, 1.0, 300.0)  # of the inputs, so that a changed epsilon or a clamp shows too
ALPHA = 12.0
BACKEND = Backend()
NOT_IN_A_LLAMA = ("minitune.models.families.", "minitune.layers.experts", "minitune.layers.gate_up_mlp")
TINY_LLAMA: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 16,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "rope_theta": 100.0,
}

Pairs = Iterator[tuple[Tensor, Tensor]]  # what the reference gives, and what it gave before the edit


def edits_in_model() -> list[str]:
    edits = [op for op in edited_ops() if op in PROBES and not _gives_the_same(PROBES[op])]
    if set(edits) <= {"lora", "nf4"} and not _gives_the_same(_llama):  # or else an op is why it differs
        edits.append("model")
    # The other families have no second form to be compared with.
    patches = [patch for patch in find_patches() if patch.module.startswith(NOT_IN_A_LLAMA) and patch.owner]
    return edits + [f"{patch.owner}.{patch.attribute}" for patch in patches]


def require_edits(trained_with: Sequence[str], where: object) -> None:
    missing = sorted(set(trained_with) - set(edits_in_model())) if trained_with else []
    if missing:
        raise UserError(
            f"{where} was trained with an edited {' and '.join(missing)}, and this process has the usual code. "
            "Use it from the script or the checkout that has the edit."
        )


def _gives_the_same(probe: Callable[[], Pairs]) -> bool:
    """Whatever modes the caller has set, and leaving its random numbers as they were."""
    exact_matmuls = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    default_dtype = torch.get_default_dtype()
    with seeded(0), torch.no_grad(), torch.autocast("cpu", enabled=False), exact_matmuls, torch.device("cpu"):
        try:
            torch.set_default_dtype(torch.float32)
            return all((found - stock).norm() <= TOLERANCE * stock.norm() for found, stock in probe())
        except Exception:  # an edit may assume a real model's sizes or attributes
            return False
        finally:
            torch.set_default_dtype(default_dtype)


def _inputs(*shape: int) -> list[Tensor]:
    return [magnitude * torch.randn(shape) for magnitude in MAGNITUDES]


def _randomized(module: nn.Module) -> Any:
    for parameter in module.parameters():
        parameter.data.normal_(std=0.5)
    return module.eval()


def _random_lora(inputs: int, outputs: int, rank: int) -> LoRA:
    lora = adapt.LoRA(inputs, outputs, rank, ALPHA, 0.25)  # the class that `add_lora` uses
    lora.initialize(torch.Generator(), torch.device("cpu"))
    return cast(LoRA, _randomized(lora))


def _linear() -> Pairs:
    linear = _randomized(Linear(16, 24, True, BACKEND))
    linear.lora = _random_lora(16, 24, rank=4)
    for x in _inputs(8, 16):
        yield linear(x), F.linear(x, linear.weight, linear.bias) + linear.lora(x)


def _lora() -> Pairs:
    for inputs, outputs, rank in ((16, 24, 4), (160, 96, 64)):
        lora = _random_lora(inputs, outputs, rank)
        for x in _inputs(8, inputs):
            yield lora(x), ALPHA / rank * (x @ lora.A.T @ lora.B.T)


def _nf4() -> Pairs:
    weight = NF4Weight.quantize(torch.randn(24, 16))
    stock = torch.empty(24 * 16)
    dequantize_into([weight.parts], [len(stock)], stock)
    yield weight.dequantize(torch.float32, BACKEND).flatten(), stock


def _rmsnorm() -> Pairs:
    norm = _randomized(RMSNorm(16, 1e-5, BACKEND))
    for x in _inputs(8, 16):
        yield norm(x), rmsnorm_forward(x, norm.weight, 1e-5)


def _rope() -> Pairs:
    angles = 3 * torch.randn(8, 4)
    for x in _inputs(8, 2, 8):
        yield rope(x, angles.cos(), angles.sin(), BACKEND), rotate(x, angles.cos(), angles.sin(), 1)


def _swiglu() -> Pairs:
    for gate, up in _inputs(2, 8, 16):
        yield swiglu(gate, up, BACKEND), swiglu_forward(gate, up)


def _mlp() -> Pairs:
    mlp = _randomized(MLP(16, 24, False, BACKEND))
    for x in _inputs(8, 16):
        yield mlp(x), mlp.down_proj(mlp.activate(mlp.gate_proj(x), mlp.up_proj(x)))


def _llama() -> Pairs:
    """From token ids to logits."""
    spec = LlamaSpec.read(Fields(TINY_LLAMA, "a tiny Llama"))
    model = _randomized(Decoder(spec, torch.float32, BACKEND).to_empty(device="cpu"))
    (batch,) = pack([Example(np.arange(8, dtype=np.int32), np.arange(8) > 0)], Packing())
    found = model.logits(model.hidden_states(model.embed(batch.tokens), batch))

    def norm(x: Tensor, layer: RMSNorm) -> Tensor:
        return rmsnorm_forward(x, layer.weight, spec.norm_eps)

    angles = torch.arange(7.0)[:, None] * TINY_LLAMA["rope_theta"] ** (-torch.arange(0, 8, 2) / 8)
    x = model.embedding.weight[:7]
    for block in model.blocks:
        a, m = block.self_attn, block.mlp
        n = norm(x, block.input_layernorm)
        q, k, v = (F.linear(n, one.weight).unflatten(1, (2, 8)) for one in (a.q_proj, a.k_proj, a.v_proj))
        q, k = (rotate(y, angles.cos(), angles.sin(), 1) for y in (q, k))
        heads = F.scaled_dot_product_attention(q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), is_causal=True)
        x = x + F.linear(heads.transpose(0, 1).flatten(1), a.o_proj.weight)
        n = norm(x, block.post_attention_layernorm)
        x = x + F.linear(F.silu(F.linear(n, m.gate_proj.weight)) * F.linear(n, m.up_proj.weight), m.down_proj.weight)
    yield found, F.linear(norm(x, model.final_norm), model.head)


def _attention() -> Pairs:
    q = torch.randn(12, 4, 8)
    k, v = torch.randn(2, 12, 2, 8)
    segments = Segments.of([9, 3])
    for window in (None, 3):
        stock = TiledAttention.apply(q, k, v, None, segments, Scoring(0.5, window, None, torch.float32))
        yield attention(q, k, v, segments, 0.5, BACKEND, window), stock


def _convolution() -> Pairs:
    x = torch.randn(8, 4)
    weight = torch.randn(4, 1, 4)
    yield causal_convolution(x, weight, _one_sequence(), BACKEND), convolve_neighbours(x, weight)


def _delta_rule() -> Pairs:
    q, k = torch.randn(2, 8, 1, 4) / 2
    v = torch.randn(8, 2, 4)
    g, beta = torch.rand(2, 8, 2)
    tree = _one_sequence()
    found, _ = gated_delta_rule(q, k, v, -g, beta, tree, BACKEND)
    stock, _ = chunked_delta_rule(q, k, v, -g, beta, tree.chunks, BACKEND, None)
    yield found, stock


def _one_sequence() -> TokenTree:
    return TokenTree(Segments.of([8]), 4, torch.device("cpu"))


PROBES: dict[str, Callable[[], Pairs]] = {
    "linear": _linear,
    "lora": _lora,
    "nf4": _nf4,
    "rmsnorm": _rmsnorm,
    "rope": _rope,
    "swiglu": _swiglu,
    "mlp": _mlp,
    "attention": _attention,
    "convolution": _convolution,
    "delta_rule": _delta_rule,
}
