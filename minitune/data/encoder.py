"""A conversation -> an example: token ids, and which of them the model must learn to write.

It takes two calls. `render` writes the text, and finds a faulty row. `encode` tokenises it.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np

from minitune.batch import Example
from minitune.config import DataConfig
from minitune.data.chat import Branch, ChatWriter
from minitune.data.images.files import Image
from minitune.data.images.in_chats import images_in, with_image_ids
from minitune.data.images.table import ImageTable
from minitune.data.messages import Chat, Text
from minitune.data.notes import Notes
from minitune.data.pieces import CONTEXT, PieceEncoder
from minitune.data.rows.joining import with_context
from minitune.data.templates.template import choose_template
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.errors import UserError

CHARACTERS_PER_TOKEN = 4  # in usual text


@dataclass
class Rendered:
    """A conversation as text, ready for the tokenizer."""

    branches: list[Branch]
    source: str
    may_split: bool = False  # into further branches
    adds_bos: bool = False  # a template writes its own BOS and EOS
    adds_eos: bool = False
    is_kept_whole: bool = False  # however long it is
    variables: dict[str, Any] = field(default_factory=dict)  # that the row gave the template, or that its answer needed
    images: list[Image] = field(default_factory=list)


class Encoder:
    """A model's tokenizer and template, under the config's `data`."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        now: datetime | None = None,
        vocab: int = sys.maxsize,
        max_positions: int = sys.maxsize,
        images: ImageTable | None = None,
    ) -> None:
        """`now` is the date that a template may write. `vocab` is the number of rows in the model's embedding."""
        self.config = config
        self.tokenizer = tokenizer
        self.template = choose_template(config, tokenizer, now or datetime.now())
        self.images = images
        if self.template:
            self.template.images = images
        self.vocab = vocab
        self.max_length = max_positions if config.max_length == "auto" else config.max_length
        self.pieces = PieceEncoder(tokenizer, self.template.any_marker if self.template else None)
        self.tools: list[dict[str, Any]] | None = None  # an agent's, which its prompts list in place of a row's own

    @property
    def facts(self) -> object:
        """What decides its tokens, besides the config, the tokenizer and the template."""
        return self.max_length, self.tools

    # Text.

    def render(self, conversation: Chat | Text, source: str, notes: Notes) -> Rendered:
        if isinstance(conversation, Text):
            return self._render_text(conversation, source)
        if self.config.supervise == "last_answer":
            conversation = with_context(conversation, conversation.answers[-1])
        writer = self.writer(conversation, source, notes)
        if writer.template.stop_token is None:
            writer.template.note(source, "ends an answer with no token that a server stops at", notes)
        images = self.images_in(conversation)
        if self.config.earlier_reasoning == "drop" or self.config.supervise == "all":
            return Rendered([writer.sequence()], source, variables=writer.variables, images=images)
        return Rendered(
            writer.branches(self.is_too_long), source, may_split=True, variables=writer.variables, images=images
        )

    def render_judged(self, answers: Sequence[Chat | Text], source: str, notes: Notes) -> list[Rendered]:
        """A pair's two answers, or a labelled one. Each is scored as one sequence, and both follow the same prompt."""
        rendered = [self.render(answer, source, notes) for answer in self._in_one_mode(answers, source, notes)]
        if any(len(one.branches) > 1 for one in rendered):
            raise UserError(
                f"{source}: this answer has several turns, and the chat template rewrites the earlier ones, so it "
                "cannot be scored as written. Set data.earlier_reasoning=drop to score it as the template has it."
            )
        prompts = {one.branches[0].text[: one.branches[0].answers[0][0]].rstrip(" ") for one in rendered}
        if len(prompts) > 1 and self.config.earlier_reasoning != "drop":
            raise UserError(
                f"{source}: the chat template gives these two answers different prompts. "
                "Give both reasoning, or neither."
            )
        return [replace(one, may_split=False, is_kept_whole=False) for one in rendered]

    def _in_one_mode(self, answers: Sequence[Chat | Text], source: str, notes: Notes) -> Sequence[Chat | Text]:
        """If either answer of a pair has reasoning, the prompt is the one for thinking."""
        chats = [answer for answer in answers if isinstance(answer, Chat)]
        if len(chats) < 2 or self.template is None:
            return answers
        if not any(self.template.reasoning.is_in(chat.messages[i]) for chat in chats for i in chat.answers):
            return answers
        return [self.template.with_thinking_on(chat, source, notes) for chat in chats]

    def render_prompt(self, conversation: Chat | Text, source: str, notes: Notes) -> Rendered:
        """What a model goes on from."""
        if isinstance(conversation, Chat):
            text = self.writer(conversation, source, notes).prompt()
            return Rendered(
                [Branch(text, [])], source, variables=conversation.variables, images=self.images_in(conversation)
            )
        text = self._without_answers_space(conversation) if conversation.prompt else conversation.answer
        return Rendered([Branch(text, [])], source, adds_bos=True)

    def writer(self, chat: Chat, source: str, notes: Notes) -> ChatWriter:
        assert self.template is not None
        return ChatWriter(self.template, chat, source, notes)

    def images_in(self, chat: Chat) -> list[Image]:
        return images_in(chat.messages, self.images) if self.images else []

    def _render_text(self, row: Text, source: str) -> Rendered:
        eos = self.tokenizer.named.get("eos_token")
        if eos is None:
            raise UserError(
                f"{source}: the tokenizer names no EOS to end this text. Set eos_token in tokenizer_config.json."
            )
        text = row.prompt + row.answer
        if row.ends and text.rstrip().endswith(eos):  # whitespace after its own EOS would earn it a second
            text = text.rstrip()
        branch = Branch(text, [(len(self._without_answers_space(row)), len(text))])
        return Rendered([branch], source, adds_bos=row.starts, adds_eos=row.ends, is_kept_whole=not row.prompt)

    def _without_answers_space(self, row: Text) -> str:
        """The prompt. In `Answer: ` + `Paris`, its last space is a part of the answer's first token."""
        if not row.prompt.endswith(" "):
            return row.prompt
        is_joined = not row.answer or self.pieces.after(row.prompt, row.answer[:CONTEXT])[0]
        return row.prompt.removesuffix(" ") if is_joined else row.prompt

    def is_too_long(self, text: str) -> bool:
        if len(text) < CHARACTERS_PER_TOKEN * self.max_length:  # or else it is not worth tokenising to find out
            return False
        return len(self.pieces.encode(Branch(text, []), self.max_length, may_join=True).ids) > self.max_length

    # Tokens.

    def encode(self, row: Rendered) -> list[Example]:
        """Its branches. One that is far past `max_length` is not tokenised to its end."""
        return [example for branch in row.branches for example in self._encode_branch(branch, row)]

    def prompt(self, conversation: Chat | Text, source: str) -> list[int]:
        rendered = self.render_prompt(conversation, source, Notes())
        (example,) = self.encode(replace(rendered, is_kept_whole=True))
        return list(example.tokens.tolist())

    def _encode_branch(self, branch: Branch, row: Rendered) -> Iterator[Example]:
        """An answer may extend the one before it in text and not in tokens. It is then a branch of its own too."""
        enough = math.inf if row.is_kept_whole else self.max_length
        while True:
            ids, answers, first_joined = self.pieces.encode(branch, enough, may_join=not row.may_split)
            if first_joined is None:
                yield self._example(ids, answers, row)
                return
            earlier = branch.answers[: first_joined + 1]
            yield from self._encode_branch(Branch(branch.text[: earlier[-1][1]], earlier), row)
            branch = Branch(branch.text, branch.answers[first_joined + 1 :])

    def _example(self, ids: list[int], answers: list[tuple[int, int]], row: Rendered) -> Example:
        tokenizer = self.tokenizer
        bos = [tokenizer.bos] if row.adds_bos and tokenizer.adds_bos and ids[:1] != [tokenizer.bos] else []
        has_eos = ids[-1:] == [tokenizer.eos] and len(bos + ids[:2]) > 1  # a lone token has nothing to predict it
        eos = [tokenizer.eos] if row.adds_eos and not has_eos else []

        tokens = np.array(bos + ids + eos, dtype=np.int32)
        supervised = np.zeros(len(tokens), dtype=bool)
        for start, end in answers:
            supervised[len(bos) + start : len(bos) + end] = True
        supervised[len(tokens) - len(eos) :] = True
        if self.images and row.images:
            return Example(with_image_ids(tokens, row.images, self.images, tokenizer), supervised, row.source)
        return Example(tokens, supervised, row.source)

    def check_in_vocabulary(self, token: int, source: str) -> None:
        if token >= self.vocab:  # on a GPU, this would be a device-side assert
            raise UserError(
                f"{source}: the token {self.tokenizer.decode([token])!r} has id {token:,}, but the model's "
                f"embedding has {self.vocab:,} rows. List it in model.add_tokens to give it one."
            )
