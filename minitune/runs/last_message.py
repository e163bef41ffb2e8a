"""A prompt as a person would quote it: its last message, without what the chat template wrote around it."""

import os
import re

from minitune.data.chats.messages import Chat
from minitune.data.chats.templates.template import ChatTemplate
from minitune.data.chats.tokens.vocabulary import any_of
from minitune.errors import UserError

MARK = "\ufdd0"  # is in no real text


def last_message(prompt: str, template: ChatTemplate) -> str:
    """Only for showing: if the template's own text is not found, more than the message is left."""
    opening, closing = _around_a_question(template)
    closings = _find_all(closing, prompt)
    if closings:
        prompt = prompt[: closings[-1].start()]
    openings = _find_all(opening, prompt)
    if openings:
        prompt = prompt[openings[-1].end() :]
    return without_markers(prompt, template)


def without_markers(text: str, template: ChatTemplate) -> str:
    return re.sub(any_of(template.markers), " ", text).strip()


def _around_a_question(template: ChatTemplate) -> tuple[str, str]:
    """What comes before and after a user's message, wherever in a chat it is."""
    chat = Chat([{"role": role, "content": MARK} for role in ("user", "assistant", "user")])
    try:
        before_first, after_first, before_last, after_last = template.render(chat, "", prompt=True).split(MARK)
    except (UserError, ValueError):  # it takes only one turn, say
        return "", ""
    opening = os.path.commonprefix([before_first[::-1], before_last[::-1]])[::-1]
    markers = list(re.finditer(any_of(template.markers), opening))
    if markers:  # what is before the last one belongs to the turn before
        opening = opening[markers[-1].start() :]
    return opening, os.path.commonprefix([after_first, after_last])


def _find_all(part: str, text: str) -> list[re.Match[str]]:
    """Whitespace is passed over, since some decoders put a space after a special token."""
    characters = [re.escape(character) for character in part if not character.isspace()]
    return list(re.finditer(r"\s*".join(characters), text)) if characters else []
