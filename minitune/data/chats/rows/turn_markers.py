"""Telling a prompt that has been through the chat template already from one that only quotes a marker."""

import re

from minitune.data.chats.messages import END_THINK, THINK, without_spaces
from minitune.data.chats.rows.cells import Cells
from minitune.data.chats.templates.marks import END_MARK
from minitune.data.chats.templates.template import ChatTemplate

MARKER_AS_TEXT = re.compile(r"<\|[^|<>]+\|>|\[/?[A-Z_]+\]")  # Llama 2's [INST] is no token of its own


class TurnMarkers:
    """What a template writes between a user's turn and the answer, and its markers. All are without whitespace."""

    def __init__(self, template: ChatTemplate) -> None:
        markers = template.markers | set(MARKER_AS_TEXT.findall(template.sample))
        self.markers = tuple(without_spaces(marker) for marker in markers if marker.strip())

        pieces = END_MARK.split(template.sample)  # before, "0", between, "1", after. Each turn's text is "x".
        between = pieces[2].removesuffix("x") if len(pieces) == 5 else ""
        self.between = without_spaces(between.partition(THINK)[0].partition(END_THINK)[0])
        self.end_of_prompt = tuple(marker for marker in self.markers if self.between.startswith(marker))

    def refuse_if_written(self, prompt: str, answer: str, cells: Cells) -> None:
        if self._are_in(prompt, answer):
            raise cells.error(
                "this prompt already has the chat template's turn markers, and would get them a second time. "
                "Set data.chat_template=none to take the text as it is, or remove the markers."
            )

    def _are_in(self, prompt: str, answer: str) -> bool:
        """It takes two signs. One alone is a quotation."""
        if not any(marker in prompt for marker in self.markers):
            return False
        prompt = without_spaces(prompt)
        answer = without_spaces(answer)
        opens_turn = prompt.startswith(self.markers)
        if not self.between or self.between not in prompt + answer:
            return opens_turn and prompt.endswith(self.end_of_prompt)
        asks_for_answer = prompt.endswith(self.between) and bool(self.end_of_prompt)
        return opens_turn or answer.endswith(self.markers) or (asks_for_answer and self.between not in self.markers)
