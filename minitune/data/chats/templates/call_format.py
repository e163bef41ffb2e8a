"""How many tool calls a template writes in one turn, and the token at which a model stops for their results."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from minitune.data.chats.messages import with_string_arguments
from minitune.data.chats.templates.samples import USER_TURN, TrySample, calling

FIRST = "sample_tool_one"
SECOND = "sample_tool_two"


@dataclass(frozen=True)
class CallFormat:
    """What samples show of one template's tool calls."""

    most_calls: float  # it drops those past this many
    stop_token: str | None  # set if it is not an answer's: gpt-oss's <|call|>, Gemma 4's <|tool_response>
    names_replies_by_id: bool  # it looks up a reply's call by the id, and does not write that id


def find_call_format(
    sample: TrySample, end_of_turn: str | None, find_markers: Callable[[str], list[str]]
) -> CallFormat:
    most_calls = math.inf
    text = _written(sample, FIRST, SECOND)
    if text and SECOND not in text:
        most_calls = 1 if FIRST in text else 0
    text = text or _written(sample, FIRST)

    # A token that also closes the first of two calls would stop a model before the second.
    calls = text.partition(FIRST)[2].rstrip()
    markers = find_markers(calls)
    stop_token = None
    if markers and end_of_turn not in markers and calls.endswith(markers[-1]) and markers.count(markers[-1]) == 1:
        stop_token = markers[-1]
    return CallFormat(most_calls, stop_token, _names_replies_by_id(sample))


def _written(sample: TrySample, *names: str) -> str:
    """A turn that calls these tools, in the form of which the template writes most."""
    turn = calling(*names)
    texts = [sample([USER_TURN, form]) for form in (turn, with_string_arguments(turn))]
    return max(texts, key=lambda text: sum(name in text for name in names))


def _names_replies_by_id(sample: TrySample) -> bool:
    turn = calling(FIRST, SECOND)
    ids = [call["id"] for call in turn["tool_calls"]]
    first, second = (sample([USER_TURN, turn, {"role": "tool", "content": "x", "tool_call_id": own}]) for own in ids)
    return first != second and ids[0] not in first
