"""Tool calls and their replies, in the form that a template takes.

Templates disagree. Most take a call's arguments as an object, and DeepSeek's as a string. Mistral's want ids of nine
characters. Llama's write a reply as JSON themselves, where others print it as it is.
"""

import hashlib
import json
import re
import string
from collections.abc import Callable
from typing import Any

from minitune.data.messages import END_THINK, Message
from minitune.data.notes import Notes
from minitune.errors import UserError

ID_CHARACTERS = string.ascii_letters + string.digits
ID_LENGTH = 9
FIRST = "sample_tool_one"
SECOND = "sample_tool_two"
RESULT = {"key": "sample result"}


def calling(*names: str, id_prefix: str = "sample00") -> Message:
    """A made-up turn that calls each of these tools."""
    calls = []
    for number, name in enumerate(names):
        calls.append({"id": f"{id_prefix}{number}", "type": "function", "function": {"name": name, "arguments": {}}})
    return {"role": "assistant", "content": "", "tool_calls": calls}


class CallFormat:
    """What made-up calls show of one template."""

    def __init__(self, after_question: Callable[..., str]) -> None:
        """`after_question(*turns)` renders them after a user's turn, or gives "" if the template refuses them."""
        self.takes_strings = False
        self.takes_objects: tuple[type, ...] = ()
        if FIRST not in after_question(calling(FIRST)):
            self.takes_strings = FIRST in after_question(_with_string_arguments(calling(FIRST)))

        def written(turn: Message, result: Any = None, **reply: str) -> str:
            replies = [] if result is None else [{"role": "tool", "content": result, **reply}]
            return after_question(self.handed_over(turn), *replies)

        self.one_call = written(calling(FIRST))
        self.two_calls = written(calling(FIRST, SECOND))
        self.takes_one_call = FIRST in self.two_calls and SECOND not in self.two_calls
        with_text = written(calling(FIRST) | {"content": SECOND}, RESULT["key"], tool_call_id="sample000")
        self.keeps_text = SECOND in with_text.partition(RESULT["key"])[0]  # Gemma 4's moves it past the reply
        self.keeps_calls_beside_text = FIRST in with_text
        self.writes_text_last = SECOND in with_text.rpartition(FIRST)[2]

        # Gemma 4's names a reply after the call with its id, and so misnames one that has none.
        by_id = [written(calling(FIRST, SECOND), "x", tool_call_id=own) for own in ("sample000", "sample001")]
        names_replies_by_id = by_id[0] != by_id[1] and "sample000" not in by_id[0]
        takes_replies = bool(written(calling(FIRST), "x", tool_call_id="sample000"))
        self.needs_ids = names_replies_by_id or (takes_replies and not written(calling(FIRST), "x"))
        self.needs_nine_characters = bool(self.one_call) and not written(calling(FIRST, id_prefix="x"))

        for result in (RESULT, [RESULT]):
            as_object = written(calling(FIRST), result, tool_call_id="sample000")
            as_json = written(calling(FIRST), json.dumps(result), tool_call_id="sample000")
            if RESULT["key"] in as_object and repr(RESULT) not in as_object and as_object != as_json:
                self.takes_objects += (type(result),)

    def handed_over(self, message: Message) -> Message:
        if "tool_calls" in message and self.takes_strings:
            return _with_string_arguments(message)
        if isinstance(message.get("content_value"), self.takes_objects):
            return message | {"content": message["content_value"]}
        return message

    def what_is_lost(self, turn: Message, has_text: bool) -> str | None:
        """Of a turn of calls as it is handed over, and what to do. `has_text` is whether it has more than reasoning."""
        if FIRST not in self.one_call:
            return "the tool calls of {}. Write them in its content as the model does, choose a model that has tools"
        if self.takes_one_call and len(turn["tool_calls"]) > 1:
            return "the tool calls of {} but the first. Give each call a turn of its own, with its reply after it"
        if turn["content"] and not self.keeps_calls_beside_text:
            return "the tool calls of {}, which has text too. Remove that text"
        if END_THINK in str(turn["content"]) and self.writes_text_last and self.keeps_text:
            return "the order of {}, whose reasoning it writes after the tool calls. Remove that reasoning"
        if has_text and not self.keeps_text:
            return "the text beside the tool calls of {}, or moves it to another turn. Remove it"
        return None

    def with_ids(self, messages: list[Message], source: str, notes: Notes) -> list[Message]:
        """If the template needs them, each call has an id of nine characters, and each reply has that of its call."""
        lacks_id = any(message["role"] == "tool" and "tool_call_id" not in message for message in messages)
        if not self.needs_nine_characters and not (self.needs_ids and lacks_id):
            return messages
        linked = []
        unanswered: list[tuple[dict[str, Any], str]] = []  # the latest turn's calls as they were, with their new ids
        earlier_ids: dict[str, str] = {}
        for index, message in enumerate(messages):
            if "tool_calls" in message:
                unanswered = [(call, _id_for(call, index, place)) for place, call in enumerate(message["tool_calls"])]
                earlier_ids |= {str(call["id"]): new_id for call, new_id in unanswered if "id" in call}
                message = message | {"tool_calls": [call | {"id": new_id} for call, new_id in unanswered]}
            elif message["role"] == "tool":
                call_id = _id_of_call_answered(message, unanswered, earlier_ids)
                if call_id is None:
                    raise UserError(
                        f"{source}: message {index + 1} is a tool's reply, and answers none of the calls before it. "
                        "Give it the `id` of its call as `tool_call_id`."
                    )
                message = message | {"tool_call_id": call_id}
            linked.append(message)
        if self.needs_nine_characters and linked != messages:
            notes.add(source, "the template needs ids of nine characters for tool calls, so they are made up.")
        return linked


def _with_string_arguments(message: Message) -> Message:
    """DeepSeek's templates also write calls only beside a null content."""
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _id_for(call: dict[str, Any], index: int, position: int) -> str:
    """Its own if that will do. Or else a hash, so that a model sees ids as varied as a server's."""
    own = call.get("id")
    if isinstance(own, str) and re.fullmatch(f"[{ID_CHARACTERS}]{{{ID_LENGTH}}}", own):
        return own
    digest = hashlib.sha256(ascii([index, position, call["function"]]).encode()).digest()
    return "".join(ID_CHARACTERS[byte % len(ID_CHARACTERS)] for byte in digest[:ID_LENGTH])


def _id_of_call_answered(
    reply: Message, unanswered: list[tuple[dict[str, Any], str]], earlier_ids: dict[str, str]
) -> str | None:
    """By the reply's id, or else by its name, or else in order. The call is taken out of `unanswered`."""
    own = str(reply["tool_call_id"]) if "tool_call_id" in reply else None
    is_known = own in earlier_ids
    for position, (call, new_id) in enumerate(unanswered):
        if is_known:
            matches = str(call.get("id")) == own
        else:
            name = call["function"]["name"]
            matches = reply.get("name", name) == name and (own is None or "id" not in call)
        if matches:
            del unanswered[position]
            return new_id
    return None if own is None else earlier_ids.get(own)
