"""What `minitune eval` prints."""

import json
from typing import Any

from minitune.errors import UserError, counted, logger, printable
from minitune.inference.model import Model
from minitune.inference.scores import Scores
from minitune.io.progress import aligned
from minitune.scorers.judge import Answer

MAX_CHARACTERS = 300  # that are shown of a prompt or an answer


def show_scores(model: Model, data: str | None, n_listed: int, as_json: bool) -> None:
    scores = _score_each_stage(model, data)
    reference = scores.get("start" if model.origin.start else "base")
    scores = {
        label: model.with_preference(one, reference if label == "tuned" else None) for label, one in scores.items()
    }
    last = list(scores.values())[-1]
    worst = sorted(range(len(last.examples)), key=lambda i: -last.examples[i][1])[:n_listed]
    if as_json:
        print(json.dumps(_as_json(scores, last, worst), allow_nan=False))
        return

    if last.tokens:  # prompts alone have no loss
        _show_losses(model, scores, worst)
    if last.answers:
        _show_means(scores, len(last.answers))
        _show_wrong(_wrong(last), n_listed)
    else:
        print("\nToken accuracy does not say how many whole answers are right. For that, add eval.metrics=exact_match.")


def _show_losses(model: Model, scores: dict[str, Scores], worst: list[int]) -> None:
    last = list(scores.values())[-1]
    print(f"{counted(len(last.examples), 'example')}, {counted(last.tokens, 'supervised token')}\n")
    print(f"{'':<8}{'loss':>8}{'perplexity':>13}{'token accuracy':>17}")
    for label, one in scores.items():
        print(f"{label:<8}{_figure(one.loss, 8, 4)}{_figure(one.perplexity, 13, 3)}{one.accuracy:>17.1%}")
    if model.origin.start:
        print("\nbase is the raw model, with no adapter.")
        if "start" in scores:
            adapter = printable(str(model.origin.start.model.adapter))
            print(f"start is the model as this run began, with the adapter {adapter}.")
    if last.preference:
        _show_preference(scores)
    if worst:
        print("\nThe worst examples, by mean loss:\n" + "".join(f"{label:>8}" for label in scores))
    for i in worst:
        losses = "".join(_figure(one.examples[i][1], 8, 4) for one in scores.values())
        print(f"{losses}  {printable(last.examples[i][0])}")


def _show_preference(scores: dict[str, Scores]) -> None:
    rows = [["", *scores]]
    for name in dict.fromkeys(name for one in scores.values() for name in one.preference):
        style = ".4g" if name == "reward_margin" else ".1%"
        figures = [format(one.preference[name], style) if name in one.preference else "-" for one in scores.values()]
        rows.append([name.replace("_", " "), *figures])
    print(f"\nThose are of the chosen answers. Against the rejected ones:\n{aligned(rows)}")


def _show_means(scores: dict[str, Scores], n_answers: int) -> None:
    names = dict.fromkeys(name for one in reversed(scores.values()) for name in one.means)
    rows = [["", *scores]]
    rows += [[printable(name), *(str(one.means.get(name, "-")) for one in scores.values())] for name in names]
    print(f"\n{counted(n_answers, 'generated answer')}, with 95% intervals:")
    print(aligned(rows))
    for label, one in scores.items():
        n_cut = sum(not answer.stopped for answer in one.answers)
        if n_cut:
            print(f"eval.max_tokens cut off {n_cut:,} of the {label} answers.")


def _wrong(scores: Scores) -> list[Answer]:
    """Those below some scorer's full mark, the lowest first. That is 1, or on another scale the best that it gave."""
    full = {}
    for name in scores.intervals:
        given = [answer.scores[name] for answer in scores.answers if name in answer.scores]
        full[name] = 1 if min(given) >= 0 and max(given) <= 1 else max(given)

    def shortfall(answer: Answer) -> float:
        return sum(full[name] - score for name, score in answer.scores.items() if "." not in name)

    return sorted((answer for answer in scores.answers if shortfall(answer) > 0), key=shortfall, reverse=True)


def _show_wrong(wrong: list[Answer], n_listed: int) -> None:
    if not wrong:
        return
    more = f", of which {n_listed:,} are shown (see --worst)" if len(wrong) > n_listed else ""
    print(f"\n{counted(len(wrong), 'wrong answer')}{more}:")
    for answer in wrong[:n_listed]:
        marks = ", ".join(f"{name} {score:.4g}" for name, score in answer.scores.items())
        print(printable(f"{answer.source}  {marks}"))
        got = answer.got if answer.stopped else answer.got + "..."
        for label, text in (("prompt", answer.prompt), ("expected", answer.expected or ""), ("got", got)):
            half = MAX_CHARACTERS // 2
            short = text if len(text) <= MAX_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
            print(f"  {label:<9}" + printable(short).replace("\n", "\\n"))


def _figure(value: float, width: int, decimals: int) -> str:
    """Right-aligned, with a space before it however large it is."""
    text = f"{value:,.{decimals}f}"
    if len(text) >= width:
        text = f"{value:.1e}"
    return " " + text.rjust(width - 1)


def _score_each_stage(model: Model, data: str | None) -> dict[str, Scores]:
    scorers = model.scorers()
    examples = model.held_out(data, with_rows=bool(scorers))
    judge = model.judge(examples, scorers)
    if model.origin.base is None:
        return {"model": model.score(examples, "tuned", judge)}
    start = {}
    if model.origin.start:  # first, so that its memory is free again when the others are loaded
        try:
            start["start"] = model.score(examples, "start", judge)
        except UserError as error:
            logger.warning(f"The model as this run began cannot be scored: {error}")
    base = model.score(examples, "base", judge)
    model.drop_copies()
    return {"base": base, **start, "tuned": model.score(examples, "tuned", judge)}


def _as_json(scores: dict[str, Scores], last: Scores, worst: list[int]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for label, one in scores.items():
        losses = {"loss": one.loss, "perplexity": one.perplexity, "accuracy": one.accuracy}
        figures[label] = (losses if one.tokens else dict.fromkeys(losses)) | one.metrics | one.preference
    listed = []
    for i in worst:
        losses = {label: one.examples[i][1] for label, one in scores.items()}
        listed.append({"source": last.examples[i][0], **losses})
    figures |= {"examples": len(last.examples), "tokens": last.tokens, "worst": listed}
    if last.answers:
        figures["answers"] = len(last.answers)
        figures["intervals"] = {label: one.intervals for label, one in scores.items()}
        figures["wrong"] = [answer.as_json() for answer in _wrong(last)]
    return figures
