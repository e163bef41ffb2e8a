"""What a reward model reads: a whole conversation, of which it scores the last token.

It is never sent a prompt to go on from. So its text is the template's rendering of all the turns at once, as
transformers' `apply_chat_template` gives it, and that is tokenised in one piece.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from minitune.batch import Example
from minitune.data.chat import Branch
from minitune.data.encoder import Encoder, Rendered
from minitune.data.messages import Chat, Text
from minitune.data.notes import Notes


class RewardEncoder(Encoder):
    """The one supervised token of an example is the one that is scored."""

    pad_token: int | None = None  # config.json's. transformers scores the last token that is not this.

    @property
    def facts(self) -> object:
        return super().facts, "for a reward model", self.pad_token

    def render_judged(self, answers: Sequence[Chat | Text], source: str, notes: Notes) -> list[Rendered]:
        return [self._render_whole(answer, source, notes) for answer in answers]

    def whole(self, conversation: Chat | Text, source: str) -> Example:
        """However long it is."""
        (example,) = self.encode(replace(self._render_whole(conversation, source, Notes()), is_kept_whole=True))
        return example

    def _render_whole(self, conversation: Chat | Text, source: str, notes: Notes) -> Rendered:
        if isinstance(conversation, Text):
            (branch,) = self._render_text(conversation, source).branches
            return Rendered([Branch(branch.text, [])], source, adds_bos=True, adds_eos=True)
        writer = self.writer(conversation, source, notes)
        text = writer.template.render(replace(writer.chat, messages=writer.handed_over), source)
        return Rendered([Branch(text, [])], source, images=self.images_in(conversation))

    def _example(self, ids: list[int], answers: list[tuple[int, int]], row: Rendered) -> Example:
        tokens = super()._example(ids, answers, row).tokens
        last = np.flatnonzero(tokens != self.pad_token).max(initial=0)
        return Example(tokens[: last + 1], np.arange(last + 1) == last, row.source)
