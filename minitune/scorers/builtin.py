"""The scorers that come with minitune. Each is called as a user's is, and uses nothing that a user's cannot.

A scorer gets all the answers at once, and returns a number for each, or None where it has nothing to say.
All of these pass over any reasoning, and judge what comes after it.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from minitune.data.messages import Message, as_text
from minitune.scorers import maths
from minitune.scorers.calls import BEGINS_A_CALL, Call, calls_in
from minitune.scorers.reply import parse_reply

Completion = str | list[Message]  # a text, or for a chat a list of the turns after the prompt
Scores = list[float | None]
Expected = Sequence[Any]  # texts. For a row of prompts it may be any cell, or None.

MOST_FIELDS = 50
NOT_JSON = object()
FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)


def exact_match(completions: list[Completion], expected: Expected) -> Scores:
    """The same text, but for whitespace at its ends."""
    pairs = zip(_answers(completions, expected), expected, strict=True)
    return [None if given is None else float(got == wanted) for (got, wanted), given in pairs]


def number(completions: list[Completion], expected: Expected) -> Scores:
    r"""The same maths: in the last \boxed{}, or else alone, or else as a solution's last number."""
    return [maths.score(got, wanted) for got, wanted in _answers(completions, expected)]


def valid_json(completions: list[Completion], expected: Expected) -> Scores:
    """The whole answer is JSON."""
    return [float(got is not NOT_JSON) for got, _ in _json_values(completions, expected)]


def json_match(
    completions: list[Completion], expected: Expected, log_extra: Callable[[str, Scores], None] | None = None
) -> Scores:
    """The same JSON by value. Each field of the expected objects gets a score of its own too."""
    pairs = _json_values(completions, expected)
    if log_extra:
        fields = dict.fromkeys(field for _, wanted in pairs if isinstance(wanted, dict) for field in wanted)
        for field in list(fields)[:MOST_FIELDS]:
            log_extra(field, [_field_score(got, wanted, field) for got, wanted in pairs])
    return [None if wanted is NOT_JSON else float(_are_equal(got, wanted)) for got, wanted in pairs]


def tool_call(
    completions: list[Completion],
    expected: Expected,
    parsed_calls: list[list[Call]] | None = None,
    expected_calls: list[list[Call]] | None = None,
) -> Scores:
    """The same tools with the same arguments, in any order. Where none is expected, any answer that tries none."""
    texts = _answers(completions, expected)
    parsed_calls = parsed_calls or [calls_in(got) for got, _ in texts]  # a run has read them, with the tools' types
    expected_calls = expected_calls or [calls_in(wanted) for _, wanted in texts]
    scores: Scores = []
    for (got, wanted), given, made, due in zip(texts, expected, parsed_calls, expected_calls, strict=True):
        is_right = len(made) == len(due) and all(_count(call, made) == _count(call, due) for call in due)
        if not due:
            is_right = is_right and bool(got) and not BEGINS_A_CALL.search(got)
        is_unread = not due and (BEGINS_A_CALL.search(wanted) or wanted.startswith(("[{", "{'")))  # calls, by the look
        scores.append(None if given is None or is_unread else float(is_right))
    return scores


BUILT_IN: dict[str, Callable[..., Scores]] = {
    scorer.__name__: scorer for scorer in (exact_match, number, valid_json, json_match, tool_call)
}


def last_answer(completion: Completion) -> str:
    """An episode that ends in a tool's result has none."""
    if isinstance(completion, str):
        return completion
    last = next(turn for turn in reversed(completion) if turn.get("role") != "user")
    return str(last["content"]) if last.get("role", "assistant") == "assistant" else ""


def _answers(completions: list[Completion], expected: Expected) -> list[tuple[str, str]]:
    pairs = zip(map(last_answer, completions), map(as_text, expected), strict=True)
    return [(parse_reply(got).answer, parse_reply(wanted).answer) for got, wanted in pairs]


# JSON.


def _json_values(completions: list[Completion], expected: Expected) -> list[tuple[Any, Any]]:
    """A code fence is taken off only where the expected answer has one."""
    pairs = []
    for got, wanted in _answers(completions, expected):
        if FENCED.fullmatch(wanted):
            got, wanted = (FENCED.sub(r"\1", text) for text in (got, wanted))
        pairs.append((_parse(got), _parse(wanted)))
    return pairs


def _parse(text: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return NOT_JSON


def _field_score(got: Any, wanted: Any, field: str) -> float | None:
    if not isinstance(wanted, dict) or field not in wanted:
        return None
    return float(isinstance(got, dict) and field in got and _are_equal(got[field], wanted[field]))


def _are_equal(a: Any, b: Any) -> bool:
    """As `==`, to which 1 is 1.0, but true is not 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_are_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def _count(value: Any, values: list[Any]) -> int:
    return sum(_are_equal(value, other) for other in values)
