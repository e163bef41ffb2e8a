"""`train.samples`: the model's own answers to a few held-out prompts, to compare before and after training."""

import json
from itertools import islice

from minitune.data.example import Example
from minitune.data.preferences import wanted_answers
from minitune.errors import first_line, notice, printable
from minitune.io.atomic import write_text
from minitune.runs.answering import answers_to
from minitune.runs.folder import RunFolder
from minitune.runs.job import Job
from minitune.runs.last_message import last_message, without_markers

MAX_TOKENS = 24  # few, because under FSDP each one gathers the whole model
MAX_CHARACTERS = 200  # that are shown of a prompt, and of the expected answer


class Samples:
    """The first few held-out examples, and what the model answered to them when this was made."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job = job
        self.folder = folder
        self.tokenizer = job.source.tokenizer
        self.template = job.data.template
        self.stop_tokens = job.stop_tokens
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
            notice(f"{self.folder.files.samples} cannot be written ({first_line(error)}).")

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
        for tokens in answers_to(prompts, MAX_TOKENS, self.job, self.folder.ranks):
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
