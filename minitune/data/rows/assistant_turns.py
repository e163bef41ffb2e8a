"""An assistant's turn: its text, its reasoning, its tool calls, and whether it is learned."""

from dataclasses import dataclass, field
from typing import Any

from minitune.data.messages import END_THINK, THINK, Message, with_reasoning, without_spaces, without_think_tags
from minitune.data.rows import spellings
from minitune.data.rows.fields import Fields, Place
from minitune.data.rows.parts import Content, read_reasoning, take_content
from minitune.data.rows.tools import Call, read_calls, take_call

WEIGHTS = {"1": 1, "1.0": 1, "true": 1, "0": 0, "0.0": 0, "false": 0}


@dataclass
class AssistantTurn:
    """An assistant's turn while it is being gathered. Some formats write its reasoning and each call apart."""

    place: Place
    text: str = ""
    reasonings: list[str] = field(default_factory=list)  # one from each place that has it. They must agree.
    calls: list[Call] = field(default_factory=list)
    weight: int = 1
    names: Message = field(default_factory=dict)
    joins_previous: bool = False
    joins_next: bool = False

    def is_continued_by(self, other: "AssistantTurn") -> bool:
        return self.joins_next or other.joins_previous

    def extend(self, other: "AssistantTurn") -> None:
        if other.weight != self.weight and not self.joins_next:
            raise other.place.error("continues the turn before it, and has another weight. Give them the same.")
        if self.joins_next and other.joins_next:
            self.reasonings = ["\n\n".join(self.reasonings + other.reasonings)]
        else:
            self.reasonings += other.reasonings
        self.text += other.text
        self.calls += other.calls
        self.weight = min(self.weight, other.weight)
        self.names |= other.names
        self.joins_next = other.joins_next

    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": with_reasoning_once(self.reasonings, self.text, self.place)}
        if self.calls:
            message["tool_calls"] = self.calls
        elif self.weight == 1 and not self.text.strip():
            raise self.place.error("is an empty answer. Fill it in, or remove it.")
        if self.weight == 0:
            message["weight"] = 0
        return message | self.names


def with_reasoning_once(reasonings: list[str], answer: str, place: Place) -> str:
    """Servers give the same reasoning under two keys, and some leave it in the answer too."""
    reasonings = [text for text in map(without_think_tags, reasonings) if text]
    if not reasonings:
        return answer
    inline, end_tag, rest = answer.partition(END_THINK)
    is_repeated = without_spaces(inline) == without_spaces(reasonings[0])  # the prompt may have had the opening tag
    if end_tag and (inline.lstrip().startswith(THINK) or is_repeated):
        reasonings.append(without_think_tags(inline))
        answer = rest.lstrip()
    if len({without_spaces(text) for text in reasonings if text}) > 1:
        raise place.error("has its reasoning twice, and the two differ. Keep one, or list its key in data.ignore_keys.")
    return with_reasoning(reasonings[0], answer)


def take_assistant_turn(fields: Fields, speaker: str, expects_parts: bool) -> AssistantTurn:
    """Its reasoning and its tool calls may be in its content, or in fields beside it."""
    place = fields.place
    turn = AssistantTurn(place, weight=take_weight(fields, default=1))
    if speaker in spellings.CALL_SPEAKERS:
        body = fields.take(spellings.CONTENT_KEYS)
        turn.joins_previous = speaker != "function_call" or body is None  # but ShareGPT's is a whole turn
        content = _take_call_turn(body, fields)
    elif speaker in spellings.REASONING_SPEAKERS:
        turn.joins_next = True
        texts = fields.take_all([*spellings.CONTENT_KEYS, "summary"])  # a summary serves if there is no more
        content = Content(reasoning=read_reasoning(texts[0] if texts else None, place))
    else:
        content = take_content(fields, "assistant", expects_parts)
    if content.replies:
        raise place.error("is the assistant's, and has a tool's reply. Give that a turn of its own.")

    turn.text = content.text
    turn.reasonings = [content.reasoning]
    turn.reasonings += [read_reasoning(value, place) for value in fields.take_all(spellings.REASONING_KEYS)]
    turn.calls = content.calls
    for value in fields.take_all(spellings.CALLS_KEYS):
        calls = read_calls(value, place)
        if turn.calls and calls and _functions(calls) != _functions(turn.calls):
            raise place.error("has its tool calls twice, and the two differ. Keep one, or see data.ignore_keys.")
        turn.calls = turn.calls or calls
    turn.names = take_names(fields)
    return turn


def _take_call_turn(body: Any, fields: Fields) -> Content:
    """The turn is itself a call, or its content is: JSON, perhaps after some reasoning."""
    place = fields.place
    if body is None and not any(key in fields for key in spellings.CALLS_KEYS):
        return Content(calls=[take_call(fields, place)])
    reasoning = ""
    if isinstance(body, str) and body.lstrip().startswith(THINK) and END_THINK in body:
        reasoning, _, body = body.partition(END_THINK)
    return Content(reasoning=reasoning, calls=read_calls(body, place))


def _functions(calls: list[Call]) -> list[dict[str, Any]]:
    return [call["function"] for call in calls]


def take_names(fields: Fields) -> Message:
    """The two keys that go to the template as they are."""
    return {key: fields.take([key]) for key in ("name", "tool_call_id") if key in fields}


def take_weight(fields: Fields, default: int) -> int:
    """1 to learn a turn, and 0 to keep it as context."""
    weights = set()
    for key in (*spellings.WEIGHT_KEYS, *spellings.INVERSE_WEIGHT_KEYS):
        for value in fields.take_all([key]):
            weight = WEIGHTS.get(str(value).strip().lower())
            if weight is None and default == 0:  # this turn is not learned anyway
                continue
            if weight is None:
                raise fields.place.error(
                    f"has the {key} {value!r}. Use 1 to learn a turn, or 0 to keep it as context. "
                    f"If it is no such switch, set data.ignore_keys=[{key}]."
                )
            weights.add(1 - weight if key in spellings.INVERSE_WEIGHT_KEYS else weight)
    if len(weights) > 1:
        raise fields.place.error("has two weights that differ. Keep one, or list its key in data.ignore_keys.")
    return weights.pop() if weights else default
