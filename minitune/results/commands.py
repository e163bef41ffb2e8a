"""What `minitune generate` and `minitune eval` print."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from minitune.data.preview import harmless
from minitune.errors import UserError, notice
from minitune.results.model import Model, Stage
from minitune.results.scores import Scores
from minitune.sampling.sampler import Sampling

# How many of a file's prompts are answered at once, and how many tokens they may have in all.
MOST_PROMPTS = 16
MOST_TOKENS = 8192


def answer(model: Model, prompt: list[int], sampling: Sampling, compare: bool) -> str:
    """Streams the answer, after the base's if they are compared, and returns it."""
    for stage in _stages(compare):
        stream = model.stream_from(prompt, sampling, stage)
        text = ""
        try:
            piece = next(stream)  # loading prints its notices before the label
            if compare:
                print(f"{stage + ':':<7}", end="")
            while True:
                text += piece
                print(harmless(piece) if sys.stdout.isatty() else piece, end="", flush=True)
                piece = next(stream)
        except StopIteration as end:
            print(flush=True)
            stopped_by_itself = end.value
            if not stopped_by_itself:
                notice(f"(cut off after {sampling.max_tokens:,} tokens: see --max-tokens)")
    return text


def chat(model: Model, sampling: Sampling, compare: bool) -> None:
    has_turns = model.prompts.is_chat
    if has_turns:
        notice("Type a message, /new to start again, or Ctrl-D to leave.")
    else:
        notice("Type a text to go on from. Each line stands alone, as there is no chat template. Ctrl-D leaves.")
    messages: list[dict[str, Any]] = []
    for line in _typed_lines():
        if line == "/new":
            messages = []
        elif has_turns:
            question = {"role": "user", "content": model.prompts.wrapped(line)}
            reply = answer(model, model.prompts.encode([*messages, question]), sampling, compare)
            if reply.strip():
                messages += [question, {"role": "assistant", "content": reply}]
        else:
            answer(model, model.prompts.encode(line), sampling, compare)


def answer_file(model: Model, path: str, sampling: Sampling, compare: bool) -> None:
    """A line of JSON for each prompt. The whole file is checked before any weight is read."""
    rows = list(model.prompts.of_file(path))
    if not rows:
        raise UserError(f"{path}:1: the file has no prompts. Add some.")
    start = 0
    while start < len(rows):
        longest = max(len(ids) for _, _, ids in rows[start : start + MOST_PROMPTS])
        group = rows[start : start + min(MOST_PROMPTS, max(1, MOST_TOKENS // longest))]
        start += len(group)

        prompts = [ids for _, _, ids in group]
        lines: list[dict[str, Any]] = [{"source": source, "prompt": text} for source, text, _ in group]
        for stage in _stages(compare):
            answers: list[list[int]] = [[] for _ in group]
            for i, token in model.write(prompts, sampling, stage):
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
        print(json.dumps(_as_json(scores, last, worst)))
        return

    print(f"{len(last.examples):,} examples, {last.tokens:,} supervised tokens\n")
    print(f"{'':<8}{'loss':>8}{'perplexity':>13}{'accuracy':>11}")
    for label, one in scores.items():
        print(f"{label:<8}{one.loss:>8.4f}{one.perplexity:>13,.3f}{one.accuracy:>11.1%}")
    if model.origin.start:
        print("\nbase is the raw model, with no adapter.")
        if "start" in scores:
            print(f"start is the model as this run began, with the adapter {model.origin.start.model.adapter}.")
    if worst:
        print("\nThe worst examples, by mean loss:\n" + "".join(f"{label:>8}" for label in scores))
    for i in worst:
        losses = "".join(f"{one.examples[i][1]:>8.4f}" for one in scores.values())
        print(f"{losses}  {last.examples[i][0]}")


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


def _stages(compare: bool) -> list[Stage]:
    return ["base", "tuned"] if compare else ["tuned"]


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")
