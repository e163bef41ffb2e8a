"""Writes the quickstart's synthetic data: cafe orders, and the kitchen ticket for each.

The ticket's format is made up here, so no model can know it before training. No evaluation order is in the
training file. The pairs are for DPO, and the sums for GRPO.
Run `python configs/quickstart/make_data.py` to write the files again.
"""

import json
import random
from collections.abc import Callable
from pathlib import Path

TRAIN_ROWS = 480
EVAL_ROWS = 24
TRAIN_PAIRS = 160
EVAL_PAIRS = 40
TRAIN_SUMS = 400
EVAL_SUMS = 64
COUNTS = {"one": 1, "a": 1, "two": 2, "three": 3, "four": 4, "five": 5}
SIZES = {"small": "S", "medium": "M", "regular": "M", "large": "L", "big": "L"}
DRINKS = ["latte", "mocha", "cappuccino", "flat white", "chai", "hot chocolate"]
MILKS = ["oat", "soy", "almond", "coconut", None]
PLACES = {"to go": "out", "to take away": "out", "for here": "in", "to drink in": "in"}
PHRASES = [
    "Could I get {order} {place}?",
    "Hi! {order} {place}, please.",
    "I'd like {order} {place}.",
    "Morning. We'll have {order}, {place}.",
    "It's {place}: {order}, thanks.",
]


def make_row(rng: random.Random) -> dict[str, str]:
    count = rng.choice(list(COUNTS))
    size = rng.choice(list(SIZES))
    drink = rng.choice(DRINKS)
    milk = rng.choice(MILKS)
    place = rng.choice(list(PLACES))
    order = f"{count} {size} {drink}"
    if COUNTS[count] > 1:
        order += "s"
    if milk:
        order += f" with {milk} milk"
    return {
        "order": rng.choice(PHRASES).format(order=order, place=place),
        "ticket": f"{COUNTS[count]}x {drink} | {SIZES[size]} | {milk or 'dairy'} | {PLACES[place]}",
    }


def make_pair(rng: random.Random) -> dict[str, str]:
    """An order that corrects one part of itself."""
    row = make_row(rng)
    first_part, size, milk, place = row["ticket"].split(" | ")
    count, drink = first_part.split("x ")
    parts = {"count": count, "size": size, "milk": milk, "place": place}
    choices = {
        "count": {f"make that {word}": str(number) for word, number in COUNTS.items() if word != "a"},
        "size": {f"make it {word}": letter for word, letter in SIZES.items()},
        "milk": {f"with {word} milk": word for word in MILKS if word},
        "place": PLACES,
    }
    name = rng.choice(list(parts))
    words, parts[name] = rng.choice([(words, value) for words, value in choices[name].items() if value != parts[name]])
    return {
        "order": f"{row['order']} {rng.choice(['Sorry,', 'No, wait,', 'Actually,'])} {words}.",
        "meant": f"{parts['count']}x {drink} | {parts['size']} | {parts['milk']} | {parts['place']}",
        "said_first": row["ticket"],
    }


def make_sum(rng: random.Random) -> dict[str, str]:
    counts = [rng.randint(2, 7), rng.randint(2, 7)]
    first, second = (f"{count} {drink}s" for count, drink in zip(counts, rng.sample(DRINKS, 2), strict=True))
    order = rng.choice(PHRASES).format(order=f"{first} and {second}", place=rng.choice(list(PLACES)))
    return {"order": order, "total": str(sum(counts))}


def write(make: Callable[[random.Random], dict[str, str]], prefix: str, n_train: int, n_eval: int, seed: int) -> None:
    rng = random.Random(seed)
    rows: dict[str, str] = {}  # by order, so that none comes twice
    while len(rows) < n_train + n_eval:
        row = make(rng)
        rows[row["order"]] = json.dumps(row) + "\n"
    lines = list(rows.values())
    Path(__file__).with_name(f"{prefix}train.jsonl").write_text("".join(lines[:n_train]))
    Path(__file__).with_name(f"{prefix}eval.jsonl").write_text("".join(lines[n_train:]))


def main() -> None:
    write(make_row, "", TRAIN_ROWS, EVAL_ROWS, seed=0)
    write(make_pair, "pairs-", TRAIN_PAIRS, EVAL_PAIRS, seed=1)
    write(make_sum, "sums-", TRAIN_SUMS, EVAL_SUMS, seed=2)


if __name__ == "__main__":
    main()
