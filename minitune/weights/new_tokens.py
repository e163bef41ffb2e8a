"""Rows of the embedding and the head that have learned nothing yet: finding them, starting them, training them.

There are two kinds. `model.add_tokens` makes new ones. And a base model often has chat tokens that never came
up in its training, so their rows are still zero or all alike. Under LoRA they would stay that way: the model
could not tell one turn marker from another, or ever choose to end its turn.

Such a row starts as the mean of the rows of the ordinary tokens that spell it. That has the right size, is
near the right meaning, and gives a logit no higher than theirs, so the model's other choices barely change.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.data.cache import Examples
from minitune.data.chats.tokenizer import Tokenizer
from minitune.errors import notice
from minitune.layers.token_rows import TokenRows
from minitune.models.decoder import Decoder
from minitune.weights.adapter import Adapter

TINY = 1e-3  # of the median row's length
# The cosine between two rows. SmolLM2's turn markers are at 0.9998 before its chat training and 0.993 after.
ALIKE = 0.999


@torch.no_grad()
def prepare_token_rows(model: Decoder, tokenizer: Tokenizer, examples: Examples, adapter: Adapter | None) -> None:
    read, written = set(examples.about["read"]), set(examples.about["written"])
    new = {*map(tokenizer.id_of, tokenizer.new), *range(model.spec.vocab, len(model.head))}
    requested = set(map(tokenizer.id_of, tokenizer.requested))
    texts = {i: text for text, i in tokenizer.added.items() if i < len(model.head)}

    if new:
        notice(f"{len(new):,} new token{'s' * (len(new) > 1)}, from id {min(new):,}: their rows are trained too.")

    for name, (matrix, _) in model.token_matrices().items():
        is_head = name == "lm_head"
        # Each matrix is judged by its own job. A BOS is never predicted, so its row of the head does not matter.
        used = read | written if model.spec.tied else written if is_head else read
        given = set(adapter.token_ids(name)) if adapter else set()
        candidates = [i for i in texts if (i in used or i in requested) and i not in new | given]
        untrained = (
            [] if adapter and f"{name}.weight" in adapter.stored else _untrained(matrix[: model.spec.vocab], candidates)
        )
        if untrained:
            tokens = ", ".join(texts[i] for i in untrained)
            notice(f"{name} has untrained rows for {tokens}. They are given a start, and trained.")
        start_rows(matrix, sorted({*new, *untrained}), tokenizer, model.spec.vocab)
        if (ids := [*{*new, *untrained, *requested, *given}]) and not matrix.requires_grad:
            setattr(model, "head_rows" if is_head else "embedding_rows", TokenRows(ids, matrix))


def _untrained(matrix: Tensor, ids: list[int]) -> list[int]:
    """Those of `ids` whose rows are next to zero, or next to another row."""
    if not ids:
        return []
    rows = F.normalize(matrix[ids].float(), dim=1)
    lengths, alike = [], torch.zeros(len(ids), device=matrix.device)
    for slab in matrix.split(4096):
        lengths.append(slab.float().norm(dim=1))
        alike += (rows @ F.normalize(slab.float(), dim=1).T > ALIKE).sum(dim=1)  # each row is like itself
    length = torch.cat(lengths)
    flags = (length[ids] < TINY * length.median()) | (alike > 1)
    return [i for i, flag in zip(ids, flags.tolist(), strict=True) if flag]


def start_rows(matrix: Tensor, ids: list[int], tokenizer: Tokenizer, stored_rows: int) -> None:
    if not ids:
        return
    texts = {i: text for text, i in tokenizer.added.items()}
    spell, blank = tokenizer.vocabulary.guarded(tokenizer.added), set(ids)
    for i in ids:
        pieces = [piece for piece in spell(texts.get(i, ""))[0] if piece < stored_rows and piece not in blank]
        matrix[i] = (matrix[pieces] if pieces else matrix[:stored_rows]).mean(dim=0, dtype=torch.float32)
