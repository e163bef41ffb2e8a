"""Rows of the embedding and the head that have learned nothing yet: finding them, starting them, training them.

There are two kinds. `model.add_tokens` makes new ones. And a base model often has chat tokens that never came
up in its training, so their rows are still zero or all alike. Under LoRA they would stay that way: the model
could not tell one turn marker from another, or ever choose to end its turn.

Such a row starts as the mean of the rows of the ordinary tokens that spell it. That has the right size, is
near the right meaning, and gives a logit no higher than theirs, so the model's other choices barely change.
"""

from collections.abc import Collection
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.data.cache import Examples
from minitune.data.templates.template import ChatTemplate
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.errors import logger
from minitune.layers.head import TokenRows
from minitune.models.decoder import Decoder
from minitune.weights.trained import TrainedTensors

TINY = 1e-3  # of the median row's length
# The cosine between two rows. SmolLM2's turn markers are at 0.9998 before its chat training and 0.993 after.
ALIKE = 0.999


class UsedTokens(NamedTuple):
    """The special tokens that a model will be trained on."""

    read: Collection[int]
    written: Collection[int]

    @classmethod
    def of_examples(cls, examples: Examples) -> Self:
        return cls(examples.about["read"], examples.about["written"])

    @classmethod
    def of_template(cls, template: ChatTemplate | None, tokenizer: Tokenizer) -> Self:
        """With no data to go by: those of an ordinary chat, or of plain text."""
        if template is None:
            ends = [] if tokenizer.eos is None else [tokenizer.eos]
            starts = [tokenizer.bos] if tokenizer.adds_bos and tokenizer.bos is not None else []
            return cls(starts + ends, ends)
        read = [tokenizer.id_of(token) for token in template.any_marker.findall(template.sample)]
        return cls(read, [tokenizer.id_of(token) for token in template.stop_tokens])


@torch.no_grad()
def prepare_token_rows(
    model: Decoder, tokenizer: Tokenizer, new_tokens: list[str], trained: TrainedTensors | None, used: UsedTokens | None
) -> None:
    """With no `used`, the model is not going to be trained, and only the rows that `trained` holds stand apart."""
    new = {tokenizer.id_of(token) for token in new_tokens} | set(range(model.spec.vocab, len(model.head)))
    requested = {tokenizer.id_of(token) for token in tokenizer.requested}
    if new and used is not None:
        tokens = "token" if len(new) == 1 else "tokens"
        logger.info(f"{len(new):,} new {tokens}, from id {min(new):,}: their rows are trained too.")

    learned = _written_by_base(model, used, tokenizer) if used else set()

    for name, (matrix, _) in model.token_matrices().items():
        attribute = "head_rows" if name == "lm_head" else "embedding_rows"
        stored = set(trained.token_ids.get(attribute, [])) if trained else set()
        is_stored_whole = trained is not None and f"{name}.weight" in trained.keys
        takes_rows = used is not None and takes_new_rows(model, name)

        untrained = set()
        if used is not None and takes_rows and not is_stored_whole:
            candidates = (_used_tokens(model, name, used) | requested) - new - stored
            untrained = _find_untrained(matrix[: model.spec.vocab], candidates - learned, tokenizer)
        if untrained:
            tokens = ", ".join(text for text, i in tokenizer.added.items() if i in untrained)
            logger.info(f"{name} has untrained rows for {tokens}. They are given a start, and trained.")
        start_rows(matrix, new | untrained, tokenizer, model.spec.vocab)

        apart = stored | new | untrained | requested if takes_rows else stored
        if apart and not matrix.requires_grad:
            setattr(model, attribute, TokenRows(list(apart), matrix))


def takes_new_rows(model: Decoder, name: str) -> bool:
    """PEFT has no place for trained rows beside a LoRA, or in just one of a tied model's two matrices."""
    matrix, _ = model.token_matrices()[name]
    return matrix.requires_grad or not (name in model.loras() or model.spec.untied)


def _used_tokens(model: Decoder, name: str, used: UsedTokens) -> set[int]:
    """Each matrix is judged by its own job. A BOS is never predicted, so its row of the head does not matter."""
    read = set(used.read)
    written = set(used.written)
    if model.spec.tied:
        return read | written
    return written if name == "lm_head" else read


def _written_by_base(model: Decoder, used: UsedTokens, tokenizer: Tokenizer) -> set[int]:
    """A model that can write a token was trained with it, even if, as in SmolVLM, its embedding has barely moved."""
    if model.spec.tied or model.spec.reward_head:
        return set()
    written = {token for token in used.written if token < model.spec.vocab}
    return written - _find_untrained(model.head[: model.spec.vocab], written, tokenizer)


def _find_untrained(matrix: Tensor, candidates: set[int], tokenizer: Tokenizer) -> set[int]:
    """Those of the special tokens among `candidates` whose rows are next to zero, or next to another row."""
    ids = [i for i in tokenizer.added.values() if i in candidates and i < len(matrix)]
    if not ids:
        return set()

    directions = F.normalize(matrix[ids].float(), dim=1)
    chunk_lengths = []
    n_alike = torch.zeros(len(ids), device=matrix.device)
    for chunk in matrix.split(4096):
        chunk_lengths.append(chunk.float().norm(dim=1))
        cosines = directions @ F.normalize(chunk.float(), dim=1).T
        n_alike += (cosines > ALIKE).sum(dim=1)
    lengths = torch.cat(chunk_lengths)
    is_untrained = (lengths[ids] < TINY * lengths.median()) | (n_alike > 1)  # each row is like itself
    return {i for i, flag in zip(ids, is_untrained.tolist(), strict=True) if flag}


def start_rows(matrix: Tensor, ids: set[int], tokenizer: Tokenizer, stored_rows: int) -> None:
    if not ids:
        return
    texts = {i: text for text, i in tokenizer.added.items()}
    spellings = tokenizer.vocabulary.spell([texts.get(i, "") for i in sorted(ids)])
    for i, spelling in zip(sorted(ids), spellings, strict=True):
        pieces = [piece for piece in spelling if piece < stored_rows and piece not in ids]
        rows = matrix[pieces] if pieces else matrix[:stored_rows]
        matrix[i] = rows.mean(dim=0, dtype=torch.float32)
