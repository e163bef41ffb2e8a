"""Turns as people write them -> messages as chat templates take them. The names are in `spellings.py`."""

from typing import Any

from minitune.data.messages import Message
from minitune.data.rows import spellings
from minitune.data.rows.assistant_turns import AssistantTurn, take_assistant_turn, take_names, take_weight
from minitune.data.rows.fields import Fields, Place, by_normalised_key
from minitune.data.rows.parts import Content, read_content, take_content, take_reply
from minitune.data.rows.spellings import ROLES, normalised


def read_messages(turns: list[Any], place: Place) -> list[Message]:
    expects_parts = any(_is_prompt_in_parts(turn) for turn in turns)
    gathered: list[Message | AssistantTurn] = []
    for number, turn in enumerate(turns, start=1):
        for piece in _read_turn(turn, place.at(f"message {number}"), expects_parts):
            last = gathered[-1] if gathered else None
            if isinstance(last, AssistantTurn) and isinstance(piece, AssistantTurn) and last.is_continued_by(piece):
                last.extend(piece)
            else:
                gathered.append(piece)
    return [piece.message() if isinstance(piece, AssistantTurn) else piece for piece in gathered]


def _is_prompt_in_parts(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("role") == "user" and isinstance(turn.get("content"), list)


def _read_turn(turn: Any, place: Place, expects_parts: bool) -> list[Message | AssistantTurn]:
    match turn:  # most are this plain, and are spared the search through the spellings
        case {"role": name, "content": str(text)} | {"from": name, "value": str(text)} if len(turn) == 2:
            if name in ("assistant", "gpt"):
                return [AssistantTurn(place, text)]
            if name in ("system", "user", "human"):
                return [{"role": ROLES[name], "content": text}]

    fields = Fields(turn if isinstance(turn, dict) else {}, place)
    fields.unwrap(spellings.MESSAGE_WRAPPERS)
    speaker = _take_speaker(fields)
    pieces: list[Message | AssistantTurn]
    if speaker is None:
        pieces = _take_exchange(fields)
    elif ROLES[speaker] == "assistant":
        pieces = [take_assistant_turn(fields, speaker, expects_parts)]
    else:
        pieces = [*_take_other_turn(fields, ROLES[speaker])]
    fields.finish()
    return pieces


def _take_speaker(fields: Fields) -> str | None:
    """One of ROLES. Of a role and a type, the type says more."""
    place = fields.place
    names = fields.take_all(spellings.ROLE_KEYS)
    types = [normalised(str(name)) for name in fields.take_all(["type"])]
    if types == ["constructor"] and not names:  # LangChain's `id` is then the path of the message's class
        names = [path[-1] for path in fields.take_all(["id"]) if isinstance(path, list)]
    types = [name for name in types if name not in spellings.PLAIN_TYPES]
    if not names and not types:
        names = fields.take_all(spellings.OTHER_ROLE_KEYS)
    speakers = [normalised(str(name)) for name in names]

    for speaker in speakers:
        if speaker not in ROLES:
            raise place.error(f"has the role {speaker!r}. Use system, user, assistant or tool.")
    for name in types:
        if name not in ROLES:
            raise place.error(f"has the `type` {name!r}, which is not known. Remove it, or see data.ignore_keys.")
    speakers += types
    if len({ROLES[speaker] for speaker in speakers}) > 1:
        raise place.error(f"has the roles {' and '.join(speakers)}. Keep one, or list its key in data.ignore_keys.")
    return speakers[-1] if speakers else None


def _take_exchange(fields: Fields) -> list[Message | AssistantTurn]:
    """A question and its answer in one object, perhaps after a system turn."""
    place = fields.place
    system = fields.take(["system"])
    prompt = fields.take(spellings.EXCHANGE_PROMPT_KEYS)
    answer = fields.take(spellings.EXCHANGE_ANSWER_KEYS)
    if system is None and prompt is None and answer is None:
        raise place.error('has no role. Write it as {"role": "user", "content": "..."}.')

    pieces: list[Message | AssistantTurn] = []
    for role, body in (("system", system), ("user", prompt)):
        if body:
            pieces += _messages_of(read_content(body, role, place), role, {}, place)
    if answer is not None:
        fields.add({"content": answer})
        pieces.append(take_assistant_turn(fields, "assistant", expects_parts=isinstance(prompt, list)))
    return pieces


def _take_other_turn(fields: Fields, role: str) -> list[Message]:
    place = fields.place
    if fields.take_all(spellings.CALLS_KEYS):
        raise place.error(f"is the {role}'s, and has reasoning or tool calls. Give those to the assistant.")
    if take_weight(fields, default=0) == 1:
        place.cells.note(f"a weight of 1 on the {role}'s turn is not used: only data.supervise=all learns such turns.")
    if not any(key in fields for key in (spellings.REPLY_KEYS if role == "tool" else spellings.CONTENT_KEYS)):
        raise place.error("has no content. Add it, or remove the message.")

    if role == "tool" and "parts" not in fields and not _holds_replies(fields):
        return [take_reply(fields, is_in_part=False)]
    return _messages_of(take_content(fields, role, expects_parts=True), role, take_names(fields), place)


def _holds_replies(fields: Fields) -> bool:
    """Whether a tool's turn is a list of replies, and not itself one."""
    body = fields.values.get("content", [None])[0]
    for part in body if isinstance(body, list) else []:
        keys = by_normalised_key(part)
        names = [normalised(str(keys["type"]))] if "type" in keys else keys
        if any(spellings.PART_KINDS.get(name) == "reply" for name in names):
            return True
    return False


def _messages_of(content: Content, role: str, names: Message, place: Place) -> list[Message]:
    """Several providers put a tool's reply in the user's turn. Each is a turn of its own, before the user's text."""
    if content.reasoning or content.calls:
        raise place.error(f"is the {role}'s, and has reasoning or tool calls. Give those to the assistant.")
    if content.replies and not content.text.strip():
        return content.replies
    return [*content.replies, {"role": role, "content": content.text} | names]
