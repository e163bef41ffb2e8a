"""Writes the quickstart's synthetic data: cafe orders, and the kitchen ticket for each.

The ticket's format is made up here, so no model can know it before training. No evaluation order is in the
training file. Run `python configs/quickstart/make_data.py` to write both files again.
"""

import json
import random
from pathlib import Path

TRAIN_ROWS = 480
EVAL_ROWS = 24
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


def main() -> None:
    rng = random.Random(0)
    rows: dict[str, str] = {}  # by order, so that none comes twice
    while len(rows) < TRAIN_ROWS + EVAL_ROWS:
        row = make_row(rng)
        rows[row["order"]] = json.dumps(row) + "\n"
    lines = list(rows.values())
    Path(__file__).with_name("train.jsonl").write_text("".join(lines[:TRAIN_ROWS]))
    Path(__file__).with_name("eval.jsonl").write_text("".join(lines[TRAIN_ROWS:]))


if __name__ == "__main__":
    main()
