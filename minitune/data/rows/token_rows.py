"""A row that is tokens already -> an example. Its columns mean what they mean to transformers and TRL."""

import json
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from minitune.batch import Example
from minitune.data.rows.cells import Cells
from minitune.data.rows.reader import RowReader

IGNORED = -100  # the label of a token that is not a target
MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # 1 at each target
COLUMNS = {"input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *MASKS}


def has_only_tokens(cells: Cells, reader: RowReader) -> bool:
    """A row that has its text too is made from that, with the model's own tokenizer and template."""
    if not cells.has_value("input_ids") or reader.mapping.settings:
        return False
    return not any(cells.has_value(column) for column in reader.usable_columns - {"system", "tools"})


def read_tokens(cells: Cells, vocab: int, supervise: str) -> Example:
    """`vocab` is the tokenizer's size."""
    tokens = _integers(cells, "input_ids")
    unknown = tokens[(tokens < 0) | (tokens >= vocab)]
    if len(unknown):
        raise cells.error(
            f"`input_ids` has {unknown[0]:,}, and this model's tokenizer has the ids 0 to {vocab - 1:,}. "
            "Tokenise the data with it, or give the text."
        )
    is_real = _mask(cells, "attention_mask", len(tokens))
    if not is_real.all():
        cells.note("padding is left out, where `attention_mask` is 0.")
    _refuse_packed(cells, is_real)

    supervised = _labelled(cells, tokens, is_real)
    for column in MASKS:
        supervised &= _mask(cells, column, len(tokens))
    tokens = tokens[is_real]
    supervised = _as_asked(supervised[is_real], supervise)
    supervised[:1] = False  # nothing comes before it to predict it from
    if not supervised.any():
        raise cells.error("no token after the first is a target, so there is nothing to learn. Remove the row.")

    cells.note("`input_ids` are taken as they are. If another tokenizer made them, `minitune preview` shows nonsense.")
    return Example(tokens.astype(np.int32), supervised, cells.source)


def _labelled(cells: Cells, tokens: NDArray[np.int64], is_real: NDArray[np.bool_]) -> NDArray[np.bool_]:
    if not cells.has_value("labels"):
        return np.ones(len(tokens), dtype=bool)
    labels = _integers(cells, "labels", len(tokens))
    is_target = (labels != IGNORED) & is_real
    wrong = np.flatnonzero(is_target & (labels != tokens))
    if len(wrong):
        at = wrong[0]
        raise cells.error(
            f"`labels` has {labels[at]} where `input_ids` has {tokens[at]}, at token {at + 1:,}. "
            f"Make each label its own token's id, not shifted, or {IGNORED}."
        )
    return is_target


def _as_asked(supervised: NDArray[np.bool_], supervise: str) -> NDArray[np.bool_]:
    """Each run of targets counts as an answer."""
    if supervise == "all":
        return np.ones_like(supervised)
    starts = np.flatnonzero(supervised[1:] & ~supervised[:-1]) + 1
    if supervise == "last_answer" and len(starts):
        supervised[: starts[-1]] = False
    return supervised


def _refuse_packed(cells: Cells, is_real: NDArray[np.bool_]) -> None:
    """Taken as one, the examples of a packed row would see each other."""
    is_packed = cells.has_value("seq_lengths") and len(_integers(cells, "seq_lengths")) > 1
    if cells.has_value("position_ids"):
        positions = _integers(cells, "position_ids", len(is_real))[is_real]
        is_packed = is_packed or bool((np.diff(positions) != 1).any())
    if is_packed:
        raise cells.error("this row is several examples, packed together. Give one to a row: minitune packs them.")


def _mask(cells: Cells, column: str, length: int) -> NDArray[np.bool_]:
    """All true, if the row has no such column."""
    if not cells.has_value(column):
        return np.ones(length, dtype=bool)
    values = _integers(cells, column, length)
    if not np.isin(values, (0, 1)).all():
        raise cells.error(f"`{column}` has other values than 0 and 1. Give one example to a row, with no weights.")
    return values == 1


def _integers(cells: Cells, column: str, length: int | None = None) -> NDArray[np.int64]:
    cell = cells.take(column)
    if isinstance(cell, str):  # a CSV has the list as JSON
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if not isinstance(cell, list) or not all(isinstance(item, int) and abs(item) < 2**63 for item in cell):
        raise cells.error(f"`{column}` is not a list of whole numbers. Write it as in [1, 15, 7].")
    if length is not None and len(cell) != length:
        raise cells.error(f"`{column}` has the length {len(cell):,}, and `input_ids` {length:,}. Make them equal.")
    return np.array(cell, dtype=np.int64)
