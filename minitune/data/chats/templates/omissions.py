"""What a template drops or changes, where no missing mark shows it."""

import json
from collections import Counter
from dataclasses import replace

from minitune.data.chats.messages import END_THINK, Chat
from minitune.data.chats.templates.chat_text import ChatText, text_of
from minitune.data.chats.templates.reasoning import after_reasoning
from minitune.data.chats.templates.template import ChatTemplate, Refusal


def check_tools(template: ChatTemplate, chat: Chat, source: str, text: str) -> None:
    if not chat.tools:
        return
    try:
        without_tools = template.render(replace(chat, tools=None), source)
    except Refusal:  # it needs them
        return
    if text == without_tools:
        raise template.error(source, "drops the list of tools. Choose a model whose template has tools")


def check_calls(template: ChatTemplate, found: ChatText, i: int, written: str) -> None:
    """A turn with tool calls has no mark, so its parts are looked for in what was `written` for it."""
    messages = found.marked.plain.messages
    content = text_of(messages[i])
    names = Counter(call["function"]["name"] for call in messages[i]["tool_calls"])
    most_calls = template.call_format.most_calls  # a name that is found may be a word of the reasoning
    if most_calls == 1 and names.total() > 1:
        problem = (
            f"drops the tool calls of message {i + 1} but the first. "
            "Give each call a turn of its own, with its reply after it"
        )
    elif most_calls == 0 or any(written.count(name) < count for name, count in names.items()):
        problem = (
            f"drops the tool calls of message {i + 1}. "
            "Write them in its content as the model does, choose a model whose template has tools"
        )
    elif _without_spaces(after_reasoning(content)) not in _without_spaces(written):
        problem = f"drops the text beside the tool calls of message {i + 1}, or moves it to another turn. Remove it"
    elif i == len(messages) - 1 and END_THINK in content and END_THINK not in written:
        problem = f"drops the reasoning beside the tool calls of message {i + 1}. Remove it"
    else:
        return
    raise template.error(found.source, problem)


def is_changed(found: ChatText, i: int) -> bool:
    """Whether message i differs before its mark, other than in whitespace or by being written as a JSON string."""
    if i not in found.ends or i not in found.marked.bodies:
        return False
    content = after_reasoning(found.marked.bodies[i].strip())
    end = found.ends[i]
    if found.text.endswith(content, 0, end):
        return False
    start = max(0, end - 8 * len(content))  # room for each character to be escaped
    written = _without_spaces(found.text[start:end])
    escaped = json.dumps(content, ensure_ascii=False)[1:-1]
    return not written.endswith((_without_spaces(content), _without_spaces(escaped)))


def _without_spaces(text: str) -> str:
    return "".join(text.split())
