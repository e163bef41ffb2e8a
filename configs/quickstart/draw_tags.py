"""Draws the synthetic price tags of quickstart-images.yaml, with what each says as JSON.

    python configs/quickstart/draw_tags.py    # into runs/tags

No held-out item is in the training data, so the model has to read.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

ITEMS = ["latte", "mocha", "chai", "scone", "bagel", "muffin", "brownie", "waffle", "cookie", "salad", "soup", "toast"]
ITEMS += ["donut", "pie", "cake", "juice", "cocoa", "lemonade", "quiche", "biscuit", "crumpet", "omelette", "yogurt"]
HELD_OUT = ["espresso", "croissant", "pancake", "sandwich", "smoothie", "tart", "pretzel", "granola"]
COLOURS = {"red": "#e03030", "green": "#20a040", "blue": "#3060e0", "yellow": "#f0d020"}
SIDE = 512


def draw_tag(item: str, price: str, sticker: str, rng: random.Random) -> Image.Image:
    tag = Image.new("RGB", (SIDE, SIDE), tuple(rng.randint(225, 255) for _ in range(3)))
    pen = ImageDraw.Draw(tag)
    for text, top in ((item, rng.randint(30, 90)), (f"${price}", rng.randint(170, 230))):
        pen.text((rng.randint(30, 110), top), text, "black", ImageFont.load_default(rng.randint(52, 76)))
    pen.circle((rng.randint(90, 420), rng.randint(380, 440)), rng.randint(35, 60), COLOURS[sticker])
    return tag.rotate(rng.uniform(-6, 6), Image.Resampling.BICUBIC, fillcolor="grey")


def write_tags(folder: Path, name: str, items: list[str], count: int) -> Path:
    rng = random.Random(name)
    (folder / name).mkdir(parents=True, exist_ok=True)
    lines = []
    for number in range(count):
        item, price, sticker = rng.choice(items), f"{rng.uniform(1, 30):.2f}", rng.choice(list(COLOURS))
        draw_tag(item, price, sticker, rng).save(folder / name / f"{number}.png")
        told = {"item": item, "price": price, "sticker": sticker}
        lines.append(json.dumps({"image": f"{name}/{number}.png", "tag": told}) + "\n")
    (folder / f"{name}.jsonl").write_text("".join(lines))
    return folder / f"{name}.jsonl"


if __name__ == "__main__":
    print(write_tags(Path("runs/tags"), "train", ITEMS, 160))
    print(write_tags(Path("runs/tags"), "eval", HELD_OUT, 32))
