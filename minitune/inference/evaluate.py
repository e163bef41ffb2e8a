"""What `minitune eval` prints."""

import importlib.util
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from minitune.errors import UserError, counted, first_line, logger, printable
from minitune.inference.model import Model
from minitune.inference.scores import Scores
from minitune.io.progress import aligned
from minitune.run import plot
from minitune.scorers.confusion import Confusion
from minitune.scorers.judge import Answer

MOST_COLUMNS = 12  # of a confusion matrix in the terminal
MAX_CHARACTERS = 300  # that are shown of a prompt or an answer


def show_scores(model: Model, data: str | None, n_listed: int, as_json: bool, picture: Path) -> None:
    scores = _score_each_stage(model, data)
    reference = scores.get("start" if model.origin.start else "base")
    scores = {
        label: model.with_preference(one, reference if label == "tuned" else None) for label, one in scores.items()
    }
    last = list(scores.values())[-1]
    worst = sorted(range(len(last.examples)), key=lambda i: -last.examples[i][1])[:n_listed]
    if last.confusion:
        _draw(last.confusion, picture)
    if as_json:
        print(json.dumps(_as_json(scores, last, worst), allow_nan=False))
        return

    if model.is_reward_model:
        _show_reward_model(last, worst)
        return
    if last.tokens:  # prompts alone have no loss
        _show_losses(model, scores, worst)
    if last.answers:
        _show_means(scores, len(last.answers))
        if last.confusion:
            _show_confusion(last.confusion)
        _show_wrong(_wrong(last), n_listed)
    else:
        print("\nToken accuracy does not say how many whole answers are right. For that, add eval.metrics=exact_match.")


def _show_reward_model(scores: Scores, worst: list[int]) -> None:
    rows = [["", "pairs", "loss", "reward accuracy", "reward margin"]]
    for name, one in {"all": scores, **scores.sources}.items():
        accuracy, margin = one.preference["reward_accuracy"], one.preference["reward_margin"]
        rows.append([name, f"{len(one.examples):,}", f"{one.loss:.4f}", f"{accuracy:.1%}", f"{margin:.4g}"])
    print(f"{aligned(rows)}\n\nThe worst pairs, by loss:")
    for source, loss in (scores.examples[i] for i in worst):
        print(f"{_figure(loss, 8, 4)}  {printable(source)}")


def _show_losses(model: Model, scores: dict[str, Scores], worst: list[int]) -> None:
    last = list(scores.values())[-1]
    print(f"{counted(len(last.examples), 'example')}, {counted(last.tokens, 'supervised token')}\n")
    print(f"{'':<8}{'loss':>8}{'perplexity':>13}{'token accuracy':>17}")
    for label, one in scores.items():
        print(f"{label:<8}{_losses(one)}")
    for name in last.sources:
        print(f"\nOn {name}:")
        for label, one in scores.items():
            print(f"{label:<8}{_losses(one.sources[name])}")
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


def _losses(scores: Scores) -> str:
    return f"{_figure(scores.loss, 8, 4)}{_figure(scores.perplexity, 13, 3)}{scores.accuracy:>17.1%}"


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


def _show_confusion(confusion: Confusion) -> None:
    """A matrix of many labels is too wide for a terminal, so each label's commonest mistake stands in for its row."""
    is_narrow = len(confusion.labels) <= MOST_COLUMNS
    numbers = [str(number) for number in range(1, len(confusion.labels) + 1)]
    rows = [["", "", "rows", "precision", "recall", "F1", *(numbers if is_narrow else ["most often taken for"])]]
    for number, (label, scores), counts in zip(numbers, confusion.by_label.items(), confusion.matrix, strict=True):
        shares = [f"{scores.precision:.1%}", f"{scores.recall:.1%}", f"{scores.f1:.3f}"]
        mistakes = Counter(
            {other: n for other, n in zip(confusion.labels, counts, strict=True) if n and other != label}
        )
        commonest = "".join(f"{printable(other)} ({n:,})" for other, n in mistakes.most_common(1))
        ending = [f"{count:,}" for count in counts] if is_narrow else [commonest]
        rows.append([number, printable(label), f"{scores.rows:,}", *shares, *ending])
    about = ", and how many of its rows got each answer" if is_narrow else ""
    print(f"\nEach label{about}:\n{aligned(rows)}")


def _draw(confusion: Confusion, picture: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        logger.info("To have the confusion matrix drawn, run `pip install matplotlib`.")
        return
    try:
        plot.draw_confusion(confusion, picture)
        logger.info(f"The confusion matrix is drawn in {picture}.")
    except (OSError, ValueError) as error:  # the scores are worth more
        logger.warning(f"--plot: {picture} cannot be written ({first_line(error)}). Name another file.")


def _wrong(scores: Scores) -> list[Answer]:
    """Those below some scorer's full mark, the lowest first. That is 1, or on another scale the best that it gave."""
    full = {}
    for name in {name for answer in scores.answers for name in answer.scores}:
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
    examples = model.held_out(data, with_rows=bool(scorers or model.config.eval.labels))
    judge = model.judge(examples, scorers)
    if model.origin.base is None or model.is_reward_model:
        return {"model": model.score(examples, "tuned", judge)}
    start = {}
    if model.origin.start:  # first, so that its memory is free again when the others are loaded
        try:
            start["start"] = model.score(examples, "start", judge)
        except UserError as error:
            logger.warning(f"The model as this run began cannot be scored: {error}")
    base = model.score(examples, "base", judge)
    model.stages.drop_copies()
    return {"base": base, **start, "tuned": model.score(examples, "tuned", judge)}


def _as_json(scores: dict[str, Scores], last: Scores, worst: list[int]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for label, one in scores.items():
        losses = {"loss": one.loss, "perplexity": one.perplexity, "accuracy": one.accuracy}
        figures[label] = {name: None if math.isnan(value) else value for name, value in losses.items()}
        figures[label] |= one.metrics | one.preference
        figures[label] |= {f"loss@{name}": own.loss for name, own in one.sources.items()}
    listed = []
    for i in worst:
        losses = {label: one.examples[i][1] for label, one in scores.items()}
        listed.append({"source": last.examples[i][0], **losses})
    figures |= {"examples": len(last.examples), "tokens": last.tokens, "worst": listed}
    if last.answers:
        figures["answers"] = len(last.answers)
        figures["intervals"] = {label: one.intervals for label, one in scores.items()}
        figures["wrong"] = [answer.as_json() for answer in _wrong(last)]
    if last.confusion:
        figures["labels"] = {label: own._asdict() for label, own in last.confusion.by_label.items()}
        figures["confusion"] = last.confusion.matrix
    return figures
