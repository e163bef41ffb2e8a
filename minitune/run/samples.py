"""`train.samples`: the model's own answers to a few held-out prompts, to compare before and after training."""

import json
from itertools import islice

from minitune.batch import Example
from minitune.data.encoder import Encoder
from minitune.data.questions import Question, questions_of
from minitune.errors import first_line, logger, printable
from minitune.io.atomic import write_text
from minitune.run.folder import RunFolder
from minitune.run.job import Job
from minitune.sampling.draw import Sampling
from minitune.trainer import Trainer

MAX_TOKENS = 24  # few, because under FSDP each one may gather the whole model
MAX_CHARACTERS = 200  # that are shown of a prompt, and of the expected answer


class Samples:
    """The first few held-out examples, and what the model answered to them when this was made."""

    def __init__(self, trainer: Trainer, job: Job, folder: RunFolder) -> None:
        self.trainer = trainer
        self.folder = folder
        self.tokenizer = job.planned.source.tokenizer
        self.stop_tokens = trainer.stop_tokens
        firsts = (_first_question(example, job.planned.encoder, job.data.form) for example in job.data.eval)
        self.questions = list(islice(filter(None, firsts), job.config.train.samples))
        self.answers_before = self._answers()

    def show_before_and_after(self) -> None:
        """They are kept in the run's folder too."""
        lines = []
        for question, before, after in zip(self.questions, self.answers_before, self._answers(), strict=True):
            prompt = question.prompt_text
            expected = question.expected or ""
            sample = {"source": question.source, "prompt": prompt, "before": before, "after": after}
            lines.append(json.dumps(sample | {"expected": expected}) + "\n")

            print(printable(question.source))
            _print_line("prompt", prompt if len(prompt) <= MAX_CHARACTERS else "..." + prompt[-MAX_CHARACTERS:])
            _print_line("before", before)
            _print_line("after", after)
            _print_line("expected", expected[:MAX_CHARACTERS])
        try:
            if lines and self.folder.ranks.is_main:
                write_text(self.folder.files.samples, "".join(lines))
        except OSError as error:
            logger.warning(f"{self.folder.files.samples} cannot be written ({first_line(error)}).")

    def _answers(self) -> list[str]:
        """One that was cut short ends in dots."""
        if not self.questions:
            return []
        prompts = [question.tokens for question in self.questions]
        texts = []
        for tokens, _ in self.trainer.generate(prompts, Sampling(MAX_TOKENS)):
            has_stopped = tokens[-1] in self.stop_tokens
            texts.append(self.tokenizer.decode(tokens[:-1]) if has_stopped else self.tokenizer.decode(tokens) + "...")
        return texts


def _print_line(label: str, text: str) -> None:
    one_line = printable(text).replace("\n", "\\n")
    print(f"  {label:<9}{one_line}")


def _first_question(example: Example, encoder: Encoder, form: str) -> Question | None:
    """Plain text has none, so the model goes on from its first token."""
    if example.row is not None:
        return next(questions_of(example, encoder, form), None)
    first, *rest = example.tokens.tolist()
    return Question(example.source, [first], encoder.tokenizer.decode([first]), encoder.tokenizer.decode(rest), {})
