"""What `minitune generate` and `minitune eval` print."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from minitune.data.preview import harmless
from minitune.errors import UserError, notice
from minitune.results.model import Model
from minitune.sampling.sampler import Sampling

TOGETHER, TOGETHER_TOKENS = 16, 8192  # prompts of a file that are answered at once


def _sides(compare: bool) -> dict[str, bool]:
    return {"base": True, "tuned": False} if compare else {"": False}


def answer(model: Model, prompt: list[int], sampling: Sampling, compare: bool) -> str:
    """Streams the answer, after the base's if they are compared, and returns it."""
    for label, base in _sides(compare).items():
        stream, text = model.stream_from(prompt, sampling, base), ""
        try:
            piece = next(stream)  # loading prints its notices before the label
            print(f"{label + ':':<7}" * compare, end="")
            while True:
                text += piece
                print(harmless(piece) if sys.stdout.isatty() else piece, end="", flush=True)
                piece = next(stream)
        except StopIteration as end:
            print(flush=True)
            if not end.value:
                notice(f"(cut off after {sampling.max_tokens:,} tokens: see --max-tokens)")
    return text


def chat(model: Model, sampling: Sampling, compare: bool) -> None:
    has_turns = model.prompts.is_chat
    notice(
        "Type a message, /new to start again, or Ctrl-D to leave."
        if has_turns
        else "Type a text to go on from. Each line stands alone, as there is no chat template. Ctrl-D leaves."
    )
    messages: list[dict[str, Any]] = []
    for line in _typed_lines():
        if line == "/new":
            messages = []
        elif has_turns:
            messages.append({"role": "user", "content": model.prompts.wrapped(line)})
            said = answer(model, model.prompts.encode(messages), sampling, compare)
            messages = [*messages, {"role": "assistant", "content": said}] if said.strip() else messages[:-1]
        else:
            answer(model, model.prompts.encode(line), sampling, compare)


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def answer_file(model: Model, path: str, sampling: Sampling, compare: bool) -> None:
    """A line of JSON for each prompt. The whole file is checked before any weight is read."""
    rows = list(model.prompts.of_file(path))
    if not rows:
        raise UserError(f"{path}:1: the file has no prompts. Add some.")
    while rows:
        count = min(TOGETHER, max(1, TOGETHER_TOKENS // max(len(ids) for _, _, ids in rows[:TOGETHER])))
        group, rows = rows[:count], rows[count:]
        lines: list[dict[str, Any]] = [{"source": source, "prompt": text} for source, text, _ in group]
        for base in _sides(compare).values():
            written: list[list[int]] = [[] for _ in group]
            for i, token in model.write([ids for _, _, ids in group], sampling, base):
                written[i].append(token)
            prefix = "base_" if base else ""
            for line, (_, _, prompt), ids in zip(lines, group, written, strict=True):
                line |= {f"{prefix}answer": model.text_of(prompt, ids), f"{prefix}stopped": ids[-1] in model.stops}
        print("\n".join(json.dumps(line) for line in lines), flush=True)


def show_scores(model: Model, data: str | None, worst: int, as_json: bool) -> None:
    sides = _sides(True) if model.origin.base else {"model": False}
    examples = model.held_out(data)
    scores = {label: model.score(examples, base) for label, base in sides.items()}
    last = list(scores.values())[-1]
    order = sorted(range(len(last.examples)), key=lambda i: -last.examples[i][1])[:worst]
    if as_json:
        figures = {
            label: {"loss": s.loss, "perplexity": s.perplexity, "accuracy": s.accuracy} for label, s in scores.items()
        }
        listed = [
            {"source": last.examples[i][0]} | {label: s.examples[i][1] for label, s in scores.items()} for i in order
        ]
        print(json.dumps(figures | {"examples": len(last.examples), "tokens": last.tokens, "worst": listed}))
        return
    print(f"{len(last.examples):,} examples, {last.tokens:,} supervised tokens\n")
    print(f"{'':<8}{'loss':>8}{'perplexity':>13}{'accuracy':>11}")
    for label, s in scores.items():
        print(f"{label:<8}{s.loss:>8.4f}{s.perplexity:>13,.3f}{s.accuracy:>11.1%}")
    if order:
        print("\nThe worst examples, by mean loss:\n" + "".join(f"{label:>8}" for label in scores))
    for i in order:
        print("".join(f"{s.examples[i][1]:>8.4f}" for s in scores.values()) + f"  {last.examples[i][0]}")
