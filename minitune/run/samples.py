"""`train.samples`: the model's own answers to a few held-out prompts, to compare before and after training."""

import json
import os
import re
from itertools import islice

from minitune.batch import Example
from minitune.data.chats.messages import Chat
from minitune.data.chats.templates.template import ChatTemplate
from minitune.data.chats.tokens.vocabulary import any_of
from minitune.data.preferences import wanted_answers
from minitune.errors import UserError, first_line, logger, printable
from minitune.io.atomic import write_text
from minitune.run.folder import RunFolder
from minitune.run.job import Job
from minitune.sampling.draw import Sampling
from minitune.trainer import Trainer

MAX_TOKENS = 24  # few, because under FSDP each one gathers the whole model
MAX_CHARACTERS = 200  # that are shown of a prompt, and of the expected answer
MARK = "\ufdd0"  # is in no real text


class Samples:
    """The first few held-out examples, and what the model answered to them when this was made."""

    def __init__(self, trainer: Trainer, job: Job, folder: RunFolder) -> None:
        self.trainer = trainer
        self.folder = folder
        self.tokenizer = job.planned.source.tokenizer
        self.template = job.data.template
        self.stop_tokens = trainer.stop_tokens
        self.examples = list(islice(wanted_answers(job.data.eval, job.data.form), job.config.train.samples))
        self.answers_before = self._answers()

    def show_before_and_after(self) -> None:
        """They are kept in the run's folder too."""
        lines = []
        for example, before, after in zip(self.examples, self.answers_before, self._answers(), strict=True):
            prompt, expected = self._texts(example)
            sample = {"source": example.source, "prompt": prompt, "before": before, "after": after}
            lines.append(json.dumps(sample | {"expected": expected}) + "\n")

            print(printable(example.source))
            _print_line("prompt", prompt if len(prompt) <= MAX_CHARACTERS else "..." + prompt[-MAX_CHARACTERS:])
            _print_line("before", before)
            _print_line("after", after)
            _print_line("expected", expected[:MAX_CHARACTERS])
        try:
            if lines and self.folder.ranks.is_main:
                write_text(self.folder.files.samples, "".join(lines))
        except OSError as error:
            logger.warning(f"{self.folder.files.samples} cannot be written ({first_line(error)}).")

    def _texts(self, example: Example) -> tuple[str, str]:
        """The last message of the prompt, and the expected answer."""
        prompt_tokens, expected_tokens = _prompt_and_answer(example)
        expected = self.tokenizer.decode([token for token in expected_tokens if token not in self.stop_tokens])
        if self.template is None:
            return self.tokenizer.decode([token for token in prompt_tokens if token != self.tokenizer.bos]), expected
        prompt = self.tokenizer.decode(prompt_tokens)
        return last_message(prompt, self.template), without_markers(expected, self.template)

    def _answers(self) -> list[str]:
        """One that was cut short ends in dots."""
        if not self.examples:
            return []
        prompts = [_prompt_and_answer(example)[0] for example in self.examples]
        texts = []
        for tokens, _ in self.trainer.generate(prompts, Sampling(MAX_TOKENS)):
            has_stopped = tokens[-1] in self.stop_tokens
            texts.append(self.tokenizer.decode(tokens[:-1]) if has_stopped else self.tokenizer.decode(tokens) + "...")
        return texts


def _print_line(label: str, text: str) -> None:
    one_line = printable(text).replace("\n", "\\n")
    print(f"  {label:<9}{one_line}")


def _prompt_and_answer(example: Example) -> tuple[list[int], list[int]]:
    """The tokens before the first supervised span, and that span."""
    start = int(example.supervised.argmax()) or len(example)  # GRPO's examples are all prompt
    end = start
    while end < len(example) and example.supervised[end]:
        end += 1
    return example.tokens[:start].tolist(), example.tokens[start:end].tolist()


def last_message(prompt: str, template: ChatTemplate) -> str:
    """A prompt as a person would quote it. If the template's own text around the message is not found, more is left."""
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
