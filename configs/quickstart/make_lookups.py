"""Writes the synthetic data of quickstart-tools.yaml and quickstart-agent.yaml.

The first has calls that the user dictates, which show a model only how a call is written. The second has questions,
each with its right number and no call. No held-out item is in either training file.
Run `python configs/quickstart/make_lookups.py` to write the files again.
"""

import json
import random
from pathlib import Path
from typing import Any

import cafe

import minitune

ITEMS = ["latte", "mocha", "chai", "scone", "bagel", "muffin", "brownie", "waffle"]
ITEMS += ["cookie", "salad", "soup", "toast", "donut", "pie", "cake", "juice"]
HELD_OUT = ["espresso", "croissant", "pancake", "sandwich", "smoothie", "tart", "pretzel"]
QUESTIONS = {
    cafe.price: ["How much is the {}?", "What do you charge for the {}?", "What would the {} cost me?"],
    cafe.stock: ["How many of the {} are left?", "Are we low on the {}?", "Count what we have of the {}."],
    cafe.time: ["How long does the {} take?", "When will the {} be ready?", "What is the wait for the {}?"],
}
DICTATED = ["Call {tool} for the {item}.", "Use {tool} on the {item}, please.", "For the {item}, look up {tool}."]


def dictated_calls() -> list[dict[str, Any]]:
    tools = [minitune.tool_schema(tool) for tool in QUESTIONS]
    rows = []
    for number, (item, tool) in enumerate((item, tool) for item in ITEMS for tool in QUESTIONS):
        request = random.Random(number).choice(DICTATED).format(tool=tool.__name__, item=item)
        call = {"name": tool.__name__, "arguments": {"item": item}}
        messages = [
            {"role": "user", "content": request},
            {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "content": str(tool(item))},
            {"role": "assistant", "content": f"It is {tool(item)}."},
        ]
        rows.append({"messages": messages, "tools": tools})
    return rows


def questions(items: list[str]) -> list[dict[str, Any]]:
    asked = [(tool, form, item) for item in items for tool, forms in QUESTIONS.items() for form in forms]
    return [{"prompt": form.format(item), "answer": str(tool(item))} for tool, form, item in asked]


def main() -> None:
    files = {"calls": dictated_calls(), "lookups-train": questions(ITEMS), "lookups-eval": questions(HELD_OUT)}
    for name, rows in files.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
