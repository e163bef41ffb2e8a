"""Which examples a fraction in `data.eval` holds out. No prompt is on both sides, which would flatter the eval loss.

Two rows go together if the whole prompt of one's last answer begins the other, or equals its prompt:

    Q1 [A1]                   its prompt, Q1, begins the next row,
    Q1  A1  Q2 [A2]           so these two go together.
    Hi  Hello  Q3 [A3]        These two only open alike,
    Hi  Hello  Q4 [A4]        and do not.

So each example keeps a hash of every prompt in it, the shortest first. Its own is the last.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from minitune.batch import Example
from minitune.data.messages import END_THINK, Chat, Row, Text
from minitune.errors import UserError, counted


def prompt_hashes(row: Row, form: str) -> list[int]:
    """None, for plain text. `form` is one of `ROW_FORMS`."""
    first = row.conversations[0]
    if isinstance(first, Chat):
        answers = first.answers if form != "prompts" else [len(first.messages)]
        return _running_hashes(_between_answers(first, answers[-1] if form == "answers" else answers[0]))

    prompt = first.prompt
    if not prompt and form != "answers":  # two whole texts share their first lines
        texts = [one.answer for one in row.conversations if isinstance(one, Text)]
        prompt = (commonprefix(texts).rpartition("\n")[0] if len(texts) > 1 else "") or first.answer
    if not prompt.strip():
        return []
    cue = prompt.split()[-1]  # with no template, an earlier answer follows the same word, such as `Assistant:`
    return _running_hashes((part + cue).encode() for part in prompt.rstrip().removesuffix(cue).split(cue))


def token_prompt_hashes(example: Example) -> list[int]:
    starts = np.flatnonzero(example.supervised[2:] & ~example.supervised[1:-1]) + 2
    return _running_hashes(part.tobytes() for part in np.split(example.tokens, starts)[:-1])


def _between_answers(chat: Chat, end: int) -> Iterator[bytes]:
    """What each prompt adds to the one before it. A history often lacks its answers' reasoning."""
    added = json.dumps([chat.tools, chat.variables]) if chat.tools or chat.variables else ""
    for turn in chat.messages[:end]:
        if turn["role"] == "assistant":
            yield added.encode()
            added = repr([call["function"] for call in turn.get("tool_calls", ())])
        text = turn["content"].rpartition(END_THINK)[2] if turn["role"] == "assistant" else turn["content"]
        added += f"\0{turn['role']}\0{text.strip()}"
    yield added.encode()


def _running_hashes(parts: Iterable[bytes]) -> list[int]:
    digest = hashlib.blake2b(digest_size=8)
    hashes = []
    for part in parts:
        digest.update(part)
        hashes.append(int.from_bytes(digest.digest()))
    return hashes


def prompt_groups(hashes: NDArray[np.uint64], ends: NDArray[np.int64]) -> NDArray[np.uint64]:
    """For each example, the shortest prompt in it that is some example's own. `hashes` are all theirs, end to end."""
    own = np.flatnonzero(np.isin(hashes, hashes[ends - 1]))
    starts = np.concatenate([[0], ends[:-1]])
    return hashes[own[np.searchsorted(own, starts)]]


def split(groups: NDArray[np.uint64], fraction: float, seed: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Which examples to train on, and which to hold out. Both stay in the files' order, and no group is parted."""
    total = len(groups)
    room = max(1, round(fraction * total))
    if room >= total:
        raise UserError(f"data.eval: {fraction} of {counted(total, 'example')} leaves none to train on. Lower it.")
    order = np.random.RandomState(seed).permutation(total)
    _, firsts, numbers, sizes = np.unique(groups[order], return_index=True, return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        raise UserError(
            "data.eval: every example has the same prompt, or goes on from it, so none can be held out. "
            "Name a file in data.eval, or remove it."
        )

    is_held_out = np.zeros(len(sizes), dtype=bool)
    for group in firsts.argsort():  # in the shuffled order
        if sizes[group] <= room:
            is_held_out[group] = True
            room -= sizes[group]
        if room == 0:
            break
    if not is_held_out.any():
        is_held_out[sizes.argmin()] = True
    return np.sort(order[~is_held_out[numbers]]), np.sort(order[is_held_out[numbers]])
