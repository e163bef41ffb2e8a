"""`distill.context`: an example as the teacher reads it, with a longer opening and then the very same token ids.

    the student    <system> Be brief.            <user> Why? <assistant> [Because.]
    the teacher    <system> THE MANUAL Be brief. <user> Why? <assistant> [Because.]

So the two have the same supervised tokens, in the same order, whatever their positions.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minitune.batch import Example, common_length
from minitune.data.encoder import Encoder
from minitune.data.messages import Chat
from minitune.data.questions import prompts_of
from minitune.errors import UserError


class WithContext(NamedTuple):
    """An example for the teacher."""

    example: Example
    opening: int  # how many of each branch's first tokens lead up to the context's end


def with_context(example: Example, context: str, encoder: Encoder) -> WithContext:
    """`context` is the setting. A row that has filled its columns has its own."""
    if example.row is None or not example.row.conversations:
        raise UserError(f"{example.source}: distill.context needs the row as text, and this has only tokens.")
    (chat,) = next(prompts_of(example.row, encoder, example.source)).conversations
    assert isinstance(chat, Chat)
    longer = _with_system(chat, context if example.row.context is None else example.row.context)
    own, taught = (np.array(encoder.prompt(one, example.source), dtype=np.int32) for one in (chat, longer))

    # The two prompts end alike. What comes before that is exchanged.
    n_alike = min(common_length(own[::-1], taught[::-1]), len(own) - common_length(own, taught))
    old, new = own[: len(own) - n_alike], taught[: len(taught) - n_alike]
    branches = []
    for branch in example.branches:
        if common_length(branch.tokens, old) < len(old) or branch.supervised[: len(old) + 1].any():
            raise UserError(
                f"{example.source}: distill.context has no one place in this chat, before all that is learned. "
                "Set data.supervise=last_answer."
            )
        tokens = np.concatenate([new, branch.tokens[len(old) :]])
        supervised = np.concatenate([np.zeros(len(new), dtype=bool), branch.supervised[len(old) :]])
        branches.append(Example(tokens, supervised))
    return WithContext(example.with_branches(branches), len(new))


def _with_system(chat: Chat, context: str) -> Chat:
    """It goes before any system turn that the row has, so that rows begin alike."""
    if not context.strip():
        return chat
    first, *rest = chat.messages
    if first["role"] == "system":
        return replace(chat, messages=[first | {"content": f"{context}\n\n{first['content']}"}, *rest])
    return replace(chat, messages=[{"role": "system", "content": context}, first, *rest])
