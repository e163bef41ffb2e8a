"""Writes the quickstart's synthetic data: cafe orders, and the kitchen ticket for each.

The ticket's format is made up here, so no model can know it before training. No evaluation order is in the
training file. Run `python configs/quickstart/make_data.py` to write both files again.
"""

import json
import random
from pathlib import Path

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
    count, size, drink, milk, place = (rng.choice(list(x)) for x in (COUNTS, SIZES, DRINKS, MILKS, PLACES))
    order = f"{count} {size} {drink}{'s' if COUNTS[count] > 1 else ''}{f' with {milk} milk' if milk else ''}"
    return {
        "order": rng.choice(PHRASES).format(order=order, place=place),
        "ticket": f"{COUNTS[count]}x {drink} | {SIZES[size]} | {milk or 'dairy'} | {PLACES[place]}",
    }


def main() -> None:
    rng, rows = random.Random(0), {}
    while len(rows) < 504:
        row = make_row(rng)
        rows[row["order"]] = json.dumps(row) + "\n"
    lines = list(rows.values())
    Path(__file__).with_name("train.jsonl").write_text("".join(lines[:480]))
    Path(__file__).with_name("eval.jsonl").write_text("".join(lines[480:]))


if __name__ == "__main__":
    main()
