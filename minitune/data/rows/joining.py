"""A prompt and its answers -> chats. A column such as `chosen` often holds a whole chat, and so repeats the prompt."""

from dataclasses import replace

from minitune.data.messages import Chat, Message, Text, as_context
from minitune.data.rows.cells import Cells
from minitune.data.rows.mapping import ColumnMapping

Side = str | list[Message]  # a prompt or an answer, as text or as turns


def as_turns(side: Side, role: str) -> list[Message]:
    return [{"role": role, "content": side}] if isinstance(side, str) else side


def joined(prompt: list[Message], answer: list[Message], mapping: ColumnMapping, cells: Cells) -> list[Message]:
    """The prompt's turns replace their copies in the answer."""
    if not prompt or not answer or answer[0]["role"] in ("assistant", "tool"):
        return prompt + answer
    # The copy is where the chat starts, or else where it comes to its last question.
    has_system = prompt[0]["role"] == "system"
    first = 1 if answer[0]["role"] == "system" and not has_system else 0
    after_last_question = max((i + 1 for i, turn in enumerate(answer) if turn["role"] == "user"), default=0)
    starts = (first, max(0, after_last_question - len(prompt)))
    is_wrapped = "prompt" in mapping and mapping.sole_column("prompt") is None
    for may_be_inside in sorted({False, is_wrapped}):
        for start in starts:
            stop = start + len(prompt)
            if _is_copy(answer[start:stop], prompt, may_be_inside):
                cells.note("the answer's turns repeat the prompt, which is used once.")
                return as_context(answer[:start]) + prompt + answer[stop:]

    if "prompt" in mapping and prompt[-1]["role"] == "user":
        key = "response" if "response" in mapping else "chosen"
        raise cells.error(
            f"data.{key} holds a chat that begins with another prompt than data.prompt. "
            "To learn that chat as it is, name its column in data.messages."
        )
    return prompt + answer


def _is_copy(turns: list[Message], prompt: list[Message], may_be_inside: bool) -> bool:
    """`may_be_inside` allows for the text that data.prompt puts around a column."""
    if [turn["role"] for turn in turns] != [turn["role"] for turn in prompt]:
        return False
    texts = [(turn["content"].strip(), own["content"].strip()) for turn, own in zip(turns, prompt, strict=True)]
    return all(copy in own if may_be_inside else copy == own for copy, own in texts)


def with_shared_prompt(pair: list[Chat | Text], cells: Cells) -> list[Chat | Text]:
    """Of two whole chats, the turns before the first answer in which they differ are only context."""
    chosen, rejected = pair
    if not isinstance(chosen, Chat) or not isinstance(rejected, Chat):
        return pair
    n_shared = _count_shared_turns(chosen.messages, rejected.messages, cells)
    return [with_context(chosen, n_shared), with_context(rejected, n_shared)]


def with_context(chat: Chat, n_turns: int) -> Chat:
    return replace(chat, messages=as_context(chat.messages[:n_turns]) + chat.messages[n_turns:])


def _count_shared_turns(chosen: list[Message], rejected: list[Message], cells: Cells) -> int:
    for i, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one | {"weight": 1} == other | {"weight": 1}:
            continue
        if one["role"] != "assistant" or other["role"] != "assistant":
            raise cells.error(
                f"the chosen and the rejected chat first differ at message {i + 1}, which is not an answer in both. "
                "Give them the same prompt, or remove the row."
            )
        return i
    if len(chosen) != len(rejected):
        raise cells.error("one chat of this pair is the start of the other, so it has no answer of its own. Add one.")
    return 0  # they are equal, which is counted later
