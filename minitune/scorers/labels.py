"""`eval.labels`: a language model as a classifier, with no new head. Each label is a branch of one tree.

    "My card has not come."  --+--  card _arrival <end>      log p = -0.2
                               +--  card _linking <end>      log p = -2.1
                               +--  exchange _rate <end>     log p = -9.4

One pass scores them all, and computes what they share once. The answer is the likeliest, so it is always a label. Its
confidence is the softmax over those sums. Without its stop token, `card` would always beat `card_arrival`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minitune.batch import Example
from minitune.config.settings import MOST_LABELS
from minitune.data.cache import Examples
from minitune.data.encoder import Encoder
from minitune.data.messages import Chat, Text, as_context
from minitune.data.notes import Notes
from minitune.data.preferences import answer_start, judged_answers
from minitune.data.questions import Question, prompts_of
from minitune.errors import RunError, UserError, counted, logger
from minitune.io.progress import ProgressBar

TREES_AT_ONCE = 16
LogProbabilities = Callable[[Sequence[Example]], list[list[float]]]  # as the trainer's


class Choice(NamedTuple):
    """The likeliest label for one prompt."""

    label: str
    confidence: float
    tokens: list[int]  # as the model would write it


class Labels:
    """A classifier's labels, and the tokens that they have as answers in training."""

    def __init__(self, labels: tuple[str, ...], encoder: Encoder) -> None:
        self.as_written = labels  # with no template, an answer may begin with a space
        self.names = [label.strip() for label in labels]
        self.encoder = encoder
        self._prompt_end: object = None
        self._endings: tuple[int, list[list[int]]] = (0, [])

    def choose(self, questions: Sequence[Question], log_probabilities: LogProbabilities) -> Iterator[Choice]:
        with ProgressBar("classifying", len(questions), "prompt", delay=1) as bar:
            for start in range(0, len(questions), TREES_AT_ONCE):
                trees = [self.tree(question) for question in questions[start : start + TREES_AT_ONCE]]
                for tree, scores in zip(trees, log_probabilities(trees), strict=True):
                    bar.update()
                    yield self._likeliest(tree, np.array(scores))

    def longest_tree(self, questions: Sequence[Question]) -> Example:
        """What the plan must have room for."""
        return self.tree(max(questions, key=lambda question: len(question.tokens)))

    def tree(self, question: Question) -> Example:
        n_replaced, endings = self._endings_after(question)
        prompt = question.tokens[: len(question.tokens) - n_replaced]
        branches = []
        for ending in endings:
            tokens = np.array(prompt + ending, dtype=np.int32)
            branches.append(Example(tokens, np.arange(len(tokens)) >= len(prompt), question.source))
        return branches[0].with_branches(branches)

    def _likeliest(self, tree: Example, scores: np.ndarray) -> Choice:
        if not np.isfinite(scores).all():
            raise RunError(
                f"{tree.source}: the labels' scores are not finite. If fp16 overflows, set model.dtype=fp32."
            )
        best = int(scores.argmax())
        branch = tree.branches[best]
        confidence = 1 / np.exp(scores - scores[best]).sum()
        return Choice(self.names[best], float(confidence), branch.tokens[branch.supervised].tolist())

    def _endings_after(self, question: Question) -> tuple[int, list[list[int]]]:
        """How many of the prompt's last tokens a label may join, as it may a space, and each label's from there on.

        That depends only on how the prompt ends, which is mostly the same in every row.
        """
        conversation = question.conversation
        if conversation is None:
            raise UserError(f"{question.source}: eval.labels needs prompts as text, and this row has only tokens.")
        prompt_end = question.tokens[-2:], isinstance(conversation, Text) and conversation.prompt[-1:]
        if prompt_end != self._prompt_end:
            branches = [self._answered(conversation, label, question.source) for label in self.as_written]
            start = min(len(question.tokens), *map(answer_start, branches))
            endings = [one.tokens[start : np.flatnonzero(one.supervised)[-1] + 1].tolist() for one in branches]
            self.encoder.check_in_vocabulary(max(map(max, endings)), "eval.labels")
            self._prompt_end = prompt_end
            self._endings = len(question.tokens) - start, endings
        return self._endings

    def _answered(self, prompt: Chat | Text, label: str, source: str) -> Example:
        conversation: Chat | Text
        if isinstance(prompt, Chat):
            answer = {"role": "assistant", "content": label}
            conversation = replace(prompt, messages=[*as_context(prompt.messages), answer])
        else:
            conversation = Text(prompt.prompt or prompt.answer, label)
        rendered = self.encoder.render(conversation, source, Notes())
        return self.encoder.encode(replace(rendered, is_kept_whole=True))[-1]

    def check(self, questions: Sequence[Question]) -> None:
        """Of held-out questions. A rare label may be only among those."""
        self.tree(questions[0])
        names = set(self.names)
        others = [question for question in questions if (question.expected or "").strip() not in names]
        if not others:
            return
        problem = f"{others[0].source}: its answer, {others[0].expected!r:.80}, is none of eval.labels."
        if len(others) == len(questions):
            raise UserError(f"{problem} Nor is any other. List them as the data spells them, or set eval.labels=auto.")
        logger.warning(f"{problem} That counts as wrong, for {counted(len(others), 'held-out answer')}.")


def find_labels(setting: str | tuple[str, ...], examples: Examples, encoder: Encoder) -> tuple[str, ...]:
    """What eval.labels stands for, given the training examples with their rows."""
    answers = _answers(examples, encoder)
    if isinstance(setting, tuple):
        first = next(answers, "")
        space = first.removesuffix(first.lstrip())
        return tuple(space + label.strip() for label in setting)

    labels: dict[str, str] = {}
    for answer in answers:
        labels.setdefault(answer.strip(), answer)
        if len(labels) > MOST_LABELS:
            break
    if not 2 <= len(labels) <= MOST_LABELS:
        count = f"over {MOST_LABELS:,}" if len(labels) > MOST_LABELS else len(labels)
        raise UserError(
            f"eval.labels is auto, and the training data's different answers number {count}. A classifier has from 2 "
            f"to {MOST_LABELS:,}. Check data.response, or list the labels."
        )
    return tuple(labels[name] for name in sorted(labels))


def _answers(examples: Examples, encoder: Encoder) -> Iterator[str]:
    for example, is_wanted in judged_answers(examples, examples.form):
        for prompt in (
            prompts_of(example.row, encoder, example.source) if is_wanted and example.row.conversations else ()
        ):
            if prompt.expected and prompt.expected.strip():
                yield prompt.expected
