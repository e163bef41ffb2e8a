"""What `minitune generate` and `minitune eval` print."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from minitune.data.chats.typed_columns import Columns
from minitune.data.files.record import folded
from minitune.errors import UserError, counted, notice, printable
from minitune.results.model import Model, Stage
from minitune.results.scores import Scores
from minitune.sampling.sampler import Sampling

# How many of a file's prompts are answered at once, and how many tokens they may have in all.
MOST_PROMPTS = 16
MOST_TOKENS = 8192


@dataclass(frozen=True)
class Options:
    """How `generate` answers each prompt, and what it shows."""

    sampling: Sampling
    compare: bool = False
    show_prompt: bool = False

    @property
    def stages(self) -> list[Stage]:
        return ["base", "tuned"] if self.compare else ["tuned"]


def generate(model: Model, prompt: str | None, file: str | None, column_flags: Sequence[str], options: Options) -> None:
    """Answers the file, or the prompt, or the columns if they are a whole prompt. With none of those, it is a chat."""
    columns: Columns = {}
    for flag in column_flags:
        columns = _with_column(model, columns, flag)
    if file is not None:
        answer_file(model, file, columns, options)
    elif prompt is not None:
        answer(model, model.prompts.encode(prompt, columns, strict=True), options)
    elif model.prompts.typed.fill_the_prompt(columns):
        answer(model, model.prompts.encode(columns), options)
    else:
        chat(model, columns, options)


def _with_column(model: Model, columns: Columns, flag: str) -> Columns:
    """`flag` is NAME=TEXT. As with settings, the last one for a name wins."""
    name, equals, text = flag.partition("=")
    if not equals:
        raise UserError(f'{flag}: a column is given as NAME=TEXT, as in "channel=email".')
    model.prompts.typed.check({name: text})
    return {**columns, folded(name): text}


def answer(model: Model, prompt: list[int], options: Options) -> str:
    """Streams the answer, after the base's if they are compared, and returns it."""
    if options.show_prompt:
        notice(f"--- the prompt, {counted(len(prompt), 'token')} ---")
        notice(printable(model.tokenizer.decode(prompt)) + "--- end ---")
    for stage in options.stages:
        stream = model.stream_from(prompt, options.sampling, stage)
        text = ""
        try:
            piece = next(stream)  # loading prints its notices before the label
            if options.compare:
                print(f"{stage + ':':<7}", end="")
            while True:
                text += piece
                print(printable(piece), end="", flush=True)
                piece = next(stream)
        except StopIteration as end:
            print(flush=True)
            stopped_by_itself = end.value
            if not stopped_by_itself:
                notice(f"(cut off after {counted(options.sampling.max_tokens, 'token')}: see --max-tokens)")
    return text


def chat(model: Model, columns: Columns, options: Options) -> None:
    prompts = model.prompts
    if prompts.is_chat:
        notice("Type a message, /new to start again, or Ctrl-D to leave.")
    else:
        notice("Type a text to go on from. Each line stands alone, as there is no chat template. Ctrl-D leaves.")
    unfilled = prompts.typed.not_given("prompt", columns)
    if len(unfilled) > 1:
        notice(f"A line fills the first of {', '.join(unfilled)} that is not set. Set one with /column NAME=TEXT.")

    messages: list[dict[str, Any]] = []
    for line in _typed_lines():
        if line == "/new":
            messages = []
        elif line.startswith("/column "):
            columns = _set_in_chat(model, columns, line.removeprefix("/column "))
        elif prompts.is_chat:
            text, row = prompts.wrap(line, columns)
            question = {"role": "user", "content": text}
            reply = answer(model, prompts.encode_messages([*messages, question], row), options)
            if reply.strip():
                messages += [question, {"role": "assistant", "content": reply}]
        else:
            answer(model, prompts.encode(line, columns), options)


def _set_in_chat(model: Model, columns: Columns, flag: str) -> Columns:
    """A slip is said, and does not end the chat."""
    try:
        changed = _with_column(model, columns, flag)
    except UserError as error:
        notice(printable(str(error)))
        return columns
    if model.prompts.typed.fill_the_prompt(changed):
        notice("That is the last column of data.prompt, which the lines that you type fill. Type its text alone.")
        return columns
    return changed


def answer_file(model: Model, path: str, columns: Columns, options: Options) -> None:
    """A line of JSON for each prompt. The whole file is checked before any weight is read."""
    rows = list(model.prompts.of_file(path, columns))
    if not rows:
        raise UserError(f"{path}:1: the file has no prompts. Add some.")
    start = 0
    while start < len(rows):
        longest = max(len(ids) for _, _, ids in rows[start : start + MOST_PROMPTS])
        group = rows[start : start + min(MOST_PROMPTS, max(1, MOST_TOKENS // longest))]
        start += len(group)

        prompts = [ids for _, _, ids in group]
        lines: list[dict[str, Any]] = [{"source": source, "prompt": text} for source, text, _ in group]
        if options.show_prompt:
            for line, prompt in zip(lines, prompts, strict=True):
                line["full_prompt"] = model.tokenizer.decode(prompt)
        for stage in options.stages:
            answers: list[list[int]] = [[] for _ in group]
            for i, token in model.write(prompts, options.sampling, stage):
                answers[i].append(token)
            prefix = "base_" if stage == "base" else ""
            for line, prompt, ids in zip(lines, prompts, answers, strict=True):
                line[f"{prefix}answer"] = model.text_of(prompt, ids)
                line[f"{prefix}stopped"] = ids[-1] in model.stops
        print("\n".join(json.dumps(line) for line in lines), flush=True)


def show_scores(model: Model, data: str | None, n_worst: int, as_json: bool) -> None:
    scores = _score_each_stage(model, data)
    last = list(scores.values())[-1]
    worst = sorted(range(len(last.examples)), key=lambda i: -last.examples[i][1])[:n_worst]
    if as_json:
        print(json.dumps(_as_json(scores, last, worst), allow_nan=False))
        return

    print(f"{counted(len(last.examples), 'example')}, {counted(last.tokens, 'supervised token')}\n")
    print(f"{'':<8}{'loss':>8}{'perplexity':>13}{'accuracy':>11}")
    for label, one in scores.items():
        print(f"{label:<8}{_figure(one.loss, 8, 4)}{_figure(one.perplexity, 13, 3)}{one.accuracy:>11.1%}")
    if model.origin.start:
        print("\nbase is the raw model, with no adapter.")
        if "start" in scores:
            adapter = printable(str(model.origin.start.model.adapter))
            print(f"start is the model as this run began, with the adapter {adapter}.")
    if worst:
        print("\nThe worst examples, by mean loss:\n" + "".join(f"{label:>8}" for label in scores))
    for i in worst:
        losses = "".join(_figure(one.examples[i][1], 8, 4) for one in scores.values())
        print(f"{losses}  {printable(last.examples[i][0])}")


def _figure(value: float, width: int, decimals: int) -> str:
    """Right-aligned, with a space before it however large it is."""
    text = f"{value:,.{decimals}f}"
    if len(text) >= width:
        text = f"{value:.1e}"
    return " " + text.rjust(width - 1)


def _score_each_stage(model: Model, data: str | None) -> dict[str, Scores]:
    examples = model.held_out(data)
    if model.origin.base is None:
        return {"model": model.score(examples, "tuned")}
    start = {}
    if model.origin.start:  # first, so that its memory is free again when the others are loaded
        try:
            start["start"] = model.score(examples, "start")
        except UserError as error:
            notice(f"The model as this run began cannot be scored: {error}")
    return {"base": model.score(examples, "base"), **start, "tuned": model.score(examples, "tuned")}


def _as_json(scores: dict[str, Scores], last: Scores, worst: list[int]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for label, one in scores.items():
        figures[label] = {"loss": one.loss, "perplexity": one.perplexity, "accuracy": one.accuracy}
    listed = []
    for i in worst:
        losses = {label: one.examples[i][1] for label, one in scores.items()}
        listed.append({"source": last.examples[i][0], **losses})
    return figures | {"examples": len(last.examples), "tokens": last.tokens, "worst": listed}


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")
