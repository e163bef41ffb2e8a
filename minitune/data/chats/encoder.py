"""A chat or a text -> an example: token ids, and which of them the model must learn to write.

The whole text is tokenised at once, as it will be when served, and a token is supervised if any of its
characters is in an answer. So in `Answer: ` + `Paris`, the token ` Paris` counts.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import cast

import numpy as np

from minitune.batch import Example
from minitune.config import DataConfig
from minitune.data.chats.messages import Chat
from minitune.data.chats.rows.shapes import Text
from minitune.data.chats.templates.answers import AnswerFinder
from minitune.data.chats.templates.branches import Branch, Brancher
from minitune.data.chats.templates.channel import REASONING
from minitune.data.chats.templates.channel_answers import ChannelAnswerFinder
from minitune.data.chats.templates.marks import QUOTED
from minitune.data.chats.templates.quotes import Quotes
from minitune.data.chats.templates.spans import Span
from minitune.data.chats.templates.template import ChatTemplate
from minitune.data.chats.tokens import long_texts
from minitune.data.chats.tokens.tokenizer import Tokenizer
from minitune.data.chats.tokens.vocabulary import Offsets
from minitune.data.notes import Notes
from minitune.errors import UserError

CHARACTERS_PER_TOKEN = 4  # in usual text


@dataclass
class Rendered:
    """A row as one text, ready for the tokenizer."""

    text: str
    answers: list[Span]  # in characters
    source: str
    plain: Text | None = None  # set if no template placed BOS and EOS
    guarded: Quotes | None = None  # set if a message quotes a turn marker
    columns: dict[str, float] = field(default_factory=dict)  # for `Example.columns`
    is_cut: bool = False  # it is so far past data.max_length that its end was never tokenised


@dataclass
class Branched:
    """A row as several texts, which will be the branches of one example."""

    branches: list[Rendered]
    columns: dict[str, float]
    is_pair: bool = False  # the chosen answer, and then the rejected one


class Encoder:
    """Makes examples of rows: `render` finds a faulty row, and `encode` is faster on many rows at once."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None, config: DataConfig) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.supervise = config.supervise
        self.max_length = config.max_length
        self.legacy = config.legacy
        self.splits_chats = config.earlier_reasoning == "train" and config.supervise == "answers" and not config.legacy
        self._by_template: dict[tuple[ChatTemplate, bool], tuple[AnswerFinder, Quotes]] = {}

    def render(self, row: Chat | Text, source: str, notes: Notes) -> Rendered:
        if isinstance(row, Text):
            return self._render_text(row, source)
        return self._render_chat(row, source, notes, may_split=False)[0]

    def render_branches(self, row: Chat | Text, source: str, notes: Notes) -> list[Rendered]:
        """Several, if the template rewrites a chat's earlier answers."""
        if isinstance(row, Text):
            return [self._render_text(row, source)]
        return self._render_chat(row, source, notes, may_split=self.splits_chats)

    def _render_text(self, row: Text, source: str) -> Rendered:
        eos = self.tokenizer.named.get("eos_token")
        if eos is None:
            raise UserError(
                f"{source}: the tokenizer names no EOS to end this text. Set eos_token in tokenizer_config.json."
            )
        answer = row.answer
        if row.ends and answer.rstrip().endswith(eos):  # whitespace after its own EOS would earn it a second
            answer = answer.rstrip()
        text = row.prompt + answer
        return Rendered(text, [(len(row.prompt), len(text))], source, plain=row)

    def _render_chat(self, chat: Chat, source: str, notes: Notes, may_split: bool) -> list[Rendered]:
        if self.legacy and chat.variables:
            chat = replace(chat, variables={})
        chat, finder, quotes = self._for_chat(chat, source)
        if self.legacy and not finder.legacy:
            notes.misread(source)
        for name in chat.variables:
            if name not in finder.template.program.names:
                notes.add(source, f"chat_template_kwargs: {finder.template.unread(name)}")

        chat = quotes.flag(chat)
        if may_split and len(chat.answers) > 1:
            branches = Brancher(finder, chat, source, notes).branches(self._is_too_long)
        else:
            branches = [Branch(*finder.find(chat, source, notes))]
        if any(QUOTED in branch.text for branch in branches):
            notes.add(source, "a message quotes one of the template's markers, which stays ordinary text.")
        return [self._rendered(branch, quotes, source) for branch in branches]

    def _is_too_long(self, prompt: str) -> bool:
        if len(prompt) < CHARACTERS_PER_TOKEN * self.max_length:  # or else it is not worth tokenising to find out
            return False
        ids, _ = self.tokenizer.encode(prompt.replace(QUOTED, "")[: 16 * CHARACTERS_PER_TOKEN * self.max_length])
        return len(ids) > self.max_length + 1

    def _rendered(self, branch: Branch, quotes: Quotes, source: str) -> Rendered:
        text, answers = branch
        if self.supervise == "last_answer":
            answers = answers[-1:]
        if QUOTED not in text:
            return Rendered(text, answers, source)
        text, answers = quotes.guard(text, answers)
        return Rendered(text, answers, source, guarded=quotes)

    def _for_chat(self, chat: Chat, source: str) -> tuple[Chat, AnswerFinder, Quotes]:
        """A model may have a second template, for the chats that have tools. The chat is put in the form for it."""
        assert self.template is not None
        template = self.template.for_tools if chat.tools else self.template
        template.check_variables(chat.variables, f"{source}: chat_template_kwargs")

        uses_channel = False
        if template.channel is not None:
            apart = template.channel.taken_apart(chat)
            # A legacy run took reasoning for an answer's text. It goes on as it began with the rows that have none.
            uses_channel = not self.legacy or any(REASONING in message for message in apart.messages)
            if uses_channel:
                chat = apart

        key = (template, uses_channel)
        if key not in self._by_template:
            self._by_template[key] = self._finder_and_quotes(template, uses_channel)
        return chat, *self._by_template[key]

    def _finder_and_quotes(self, template: ChatTemplate, uses_channel: bool) -> tuple[AnswerFinder, Quotes]:
        channel = template.channel
        if channel is None or not uses_channel:
            return AnswerFinder(template, self.legacy), Quotes(template.markers, self.tokenizer.vocabulary)

        markers = template.markers - channel.own_tags  # these end no turn. Like <think>, they always get their ids.
        return ChannelAnswerFinder(template, channel), Quotes(markers, self.tokenizer.vocabulary)

    def encode(self, rows: Sequence[Rendered]) -> Iterator[Example]:
        """The tokenizer's work is done in this call, and the rest as the examples are taken."""
        texts = ["" if _goes_alone(row) else row.text for row in rows]
        encodings = self.tokenizer.vocabulary.encode_many(texts)
        return self._examples(rows, encodings)

    def _examples(self, rows: Sequence[Rendered], encodings: Iterable[tuple[list[int], Offsets]]) -> Iterator[Example]:
        for row, (ids, offsets) in zip(rows, encodings, strict=True):
            if _goes_alone(row):
                ids, offsets = self._encode_alone(row)
            yield self._example(row, ids, offsets)

    def _encode_alone(self, row: Rendered) -> tuple[list[int], Offsets]:
        encode = row.guarded.encode_guarded if row.guarded else self.tokenizer.encode
        if not long_texts.is_long(row.text):
            return encode(row.text)
        is_kept_whole = row.plain is not None and not row.plain.prompt  # it is split into windows
        tokens = long_texts.encode_in_parts(encode, row.text, None if is_kept_whole else self.max_length)
        row.is_cut = not tokens.is_whole
        return tokens.table[:, 0].tolist(), cast(Offsets, tokens.table[:, 1:])

    def _example(self, row: Rendered, ids: list[int], offsets: Offsets) -> Example:
        # A template writes its own BOS and EOS. Other text gets them here, unless it has them.
        bos = []
        eos = []
        if row.plain is not None and row.plain.starts:
            bos = self._missing_bos(ids)
        if row.plain is not None and row.plain.ends and not row.is_cut:
            has_eos = ids[-1:] == [self.tokenizer.eos]
            if not has_eos or len(bos) + len(ids) < 2:  # a lone token has nothing to be predicted from
                eos = [self.tokenizer.id_of(self.tokenizer.named["eos_token"])]
        tokens = np.array(bos + ids + eos, dtype=np.int32)

        supervised = np.full(len(tokens), self.supervise == "all")
        for start, end in row.answers:
            first = bisect_right(offsets, start, key=itemgetter(1))  # the first token that ends after its start
            if not self.legacy and first < len(ids) and self._is_header(row.text, ids[first], offsets[first], start):
                first += 1
            stop = bisect_left(offsets, end, key=itemgetter(0))  # the first that starts at or after its end
            supervised[len(bos) + first : len(bos) + stop] = True
        if eos:
            supervised[-1] = True
        supervised[:1] = False  # nothing comes before it to predict it from
        return Example(tokens, supervised, row.source, row.columns)

    def _is_header(self, text: str, token: int, span: Span, answer_start: int) -> bool:
        """Phi-3's <|assistant|> swallows the whitespace after it, an answer's too. It is still the prompt's."""
        start, end = span
        is_shared = start < answer_start and text[answer_start:end].isspace()
        return (
            is_shared and self.template is not None and self.tokenizer.decode([token]).strip() in self.template.markers
        )

    def prompt(self, row: Chat | Text, source: str) -> list[int]:
        """The tokens that a model goes on from."""
        if isinstance(row, Text):
            ids, _ = self.tokenizer.encode(row.prompt or row.answer)
            return self._missing_bos(ids) + ids

        chat, finder, quotes = self._for_chat(row, source)
        text = finder.prompt(quotes.flag(chat), source)
        if QUOTED in text:
            text, _ = quotes.guard(text, [])
            ids, _ = quotes.encode_guarded(text)
        else:
            ids, _ = self.tokenizer.encode(text)
        return ids

    def _missing_bos(self, ids: list[int]) -> list[int]:
        """BOS, if the tokenizer wants one and these ids do not start with it."""
        bos = self.tokenizer.bos
        if bos is not None and self.tokenizer.adds_bos and ids[:1] != [bos]:
            return [bos]
        return []


def _goes_alone(row: Rendered) -> bool:
    """A guarded row needs a tokenizer of its own, and a very long one is tokenised in parts."""
    return row.guarded is not None or long_texts.is_long(row.text)
