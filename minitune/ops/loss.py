"""The loss: how unlikely the model finds the token that really comes next. h is a hidden state, and W the head.

    forward     logits = h W^T        loss = logsumexp(logits) - logits[target]
    backward    d_logits = softmax(logits) - onehot(target)        dh = d_logits W        dW = d_logits^T h

The logits are a step's largest tensor: 8,192 tokens over a vocabulary of 128,256 take 4 GiB in fp32, and autograd would
keep several such. So the fused form takes the head and the loss together, a chunk of tokens at a time, and keeps none.

A token's loss depends on its own h alone. So forward can already find dh, while the logits are at hand, and backward
only multiplies it by whatever weight the objective gave that loss. dW mixes the tokens and needs their weights first,
so a head that is trained computes its logits twice.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.backend import Backend
from minitune.ops.edits import reference

CHUNK_TOKENS = 256
FALLBACK_TOKENS = 32  # PyTorch makes several passes in fp32, and so few tokens' logits stay in a CPU's cache
# Most probabilities are too small for fp16, and forward does not know the loss scale yet. So it finds
# gradients that are this many times too large. It is a power of two, which costs no rounding.
GRADIENT_SCALE = 1024.0

Loss = Callable[..., tuple[Tensor, Tensor]]  # such as `cross_entropy`, below


@reference("cross_entropy", checksum="74f716bb")
def reference_token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """The reference. logits: [tokens, vocabulary], targets: [tokens] -> [tokens] in fp32."""
    return F.cross_entropy(logits.float(), targets, reduction="none")


@reference("cross_entropy", checksum="04dff31e")
def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    """Gemma keeps its logits between -cap and cap, and leaves the small ones as they are. Most models have no cap."""
    return logits if cap is None else cap * torch.tanh(logits.float() / cap)


def fused_token_losses(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    backend: Backend,
    chunk_tokens: int = CHUNK_TOKENS,
    new_ids: Tensor | None = None,
    new_weights: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """The reference's losses for the logits `hidden @ head.T`. hidden: [tokens, hidden], head: [vocabulary, hidden].

    Usually there are no `new_ids`. They are tokens that were added to a frozen head, and `new_weights` are their rows.
    """
    kernel = pick_loss("cross_entropy", cross_entropy, backend)

    def losses_of(logits: Tensor, chunk: slice, scales: Tensor | None) -> tuple[Tensor, Tensor]:
        return kernel(logits, targets[chunk], scales, cap)

    return ChunkedLoss.apply(hidden, head, new_weights, new_ids, losses_of, chunk_tokens, torch.is_grad_enabled())


class ChunkedLoss(torch.autograd.Function):
    """The head and the loss as one node of autograd's graph. It keeps only dh, unless the head is trained."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        new_weights: Tensor | None,
        new_ids: Tensor | None,
        losses_of: Callable[[Tensor, slice, Tensor | None], tuple[Tensor, Tensor]],
        chunk_tokens: int,
        has_backward: bool,
    ) -> Tensor:
        assert new_weights is None or not head.requires_grad
        ctx.losses_of = losses_of
        ctx.chunks = _chunks(len(hidden), chunk_tokens)

        weight = head.to(hidden.dtype)
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden) if has_backward else None
        d_new_logits = None if new_ids is None else hidden.new_empty(len(hidden), len(new_ids))
        buffer = hidden.new_empty(min(len(hidden), chunk_tokens), len(head))  # each chunk's logits in turn
        for chunk in ctx.chunks:
            logits = torch.mm(hidden[chunk], weight.T, out=buffer[: len(hidden[chunk])])
            if new_ids is not None and new_weights is not None:
                logits.index_copy_(1, new_ids, hidden[chunk] @ new_weights.to(hidden.dtype).T)

            # The losses and d_logits, and from those dh.
            scales = torch.full_like(losses[chunk], GRADIENT_SCALE) if has_backward else None
            losses[chunk], d_logits = losses_of(logits, chunk, scales)

            if d_hidden is None:
                continue
            if new_ids is None or new_weights is None or d_new_logits is None:  # as usual
                torch.mm(d_logits, weight, out=d_hidden[chunk])
            else:
                d_new_logits[chunk] = d_logits[:, new_ids]
                d_logits.index_fill_(1, new_ids, 0)
                d_hidden[chunk] = d_logits @ weight + d_new_logits[chunk] @ new_weights.to(hidden.dtype)

        _, train_head, train_new = ctx.needs_input_grad[:3]
        ctx.save_for_backward(d_hidden, d_new_logits, hidden if train_head or train_new else None, head)
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_new_logits, hidden, head = ctx.saved_tensors
        _, train_head, train_new = ctx.needs_input_grad[:3]
        token_weights = (d_losses / GRADIENT_SCALE)[:, None]
        d_hidden = (d_hidden * token_weights).to(d_hidden.dtype)

        # That is all, unless the head or some new rows of it are trained.
        d_new_weights = (d_new_logits * token_weights).T @ hidden.float() if train_new else None
        d_head = None
        if train_head:
            weight = head.to(hidden.dtype)
            d_head = torch.zeros_like(head, dtype=torch.float32)  # in 16 bits, each chunk would add error
            for chunk in ctx.chunks:
                _, d_logits = ctx.losses_of(hidden[chunk] @ weight.T, chunk, d_losses[chunk])
                d_head += d_logits.T @ hidden[chunk]
                del d_logits
        return d_hidden, d_head, d_new_weights, None, None, None, None


def cross_entropy(
    logits: Tensor, targets: Tensor, scales: Tensor | None, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's loss and, given `scales`, its d_logits times its scale, written over `logits`.

    It is the PyTorch fallback of kernels/cross_entropy.py.
    """
    shifted = logits.to(torch.float32, copy=scales is None)
    if cap is not None:
        tanh = shifted.div_(cap).tanh_()
        shifted = cap * tanh
    shifted -= shifted.amax(dim=1, keepdim=True)
    at_target = shifted.gather(1, targets[:, None])
    total = shifted.exp_().sum(dim=1, keepdim=True)
    losses = total.log() - at_target
    if scales is not None:
        d_logits = shifted.mul_(scales[:, None] / total)
        # The target's probability less 1 is found from its loss, where nothing cancels.
        d_logits.scatter_(1, targets[:, None], (-losses).expm1() * scales[:, None])
        if cap is not None:  # the cap's own derivative is 1 - tanh^2
            d_logits.addcmul_(d_logits, tanh.square_(), value=-1)
        logits.copy_(d_logits)
    return losses[:, 0], logits


def pick_loss(name: str, fallback: Loss, backend: Backend) -> Loss:
    """Its kernel or, where there is none, the fallback on a few tokens at a time."""

    def in_small_chunks(logits: Tensor, targets: Tensor, scales: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        losses = []
        for chunk in _chunks(len(logits), FALLBACK_TOKENS):
            chunk_scales = None if scales is None else scales[chunk]
            chunk_losses, _ = fallback(logits[chunk], targets[chunk], chunk_scales, *rest)
            losses.append(chunk_losses)
        return torch.cat(losses), logits

    kernel = backend.pick(name, fallback)
    return in_small_chunks if kernel is fallback else kernel


def _chunks(n_tokens: int, size: int) -> list[slice]:
    """The fewest of at most `size` tokens, and about equal, since even a short one reads the whole head."""
    n_chunks = math.ceil(n_tokens / size)
    return [slice(i * n_tokens // n_chunks, (i + 1) * n_tokens // n_chunks) for i in range(n_chunks)]
