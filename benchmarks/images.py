"""Three epochs of LoRA on SmolVLM-256M-Instruct, with its tower frozen, against TRL's `SFTTrainer`.

    python benchmarks/images.py --tiles 1

The pictures are quickstart-images.yaml's. The time is that of the whole training, from cold caches. minitune's includes
loading the weights, and its tower's one pass over the pictures.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from post_training import compare

from configs.quickstart.draw_tags import ITEMS, write_tags
from minitune.checks.choose import choose_dtype
from minitune.hardware import DTYPE_NAMES, detect

EPOCHS = 3
QUESTION = "Give the item, the price and the sticker's colour as JSON."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiles", type=int, choices=[1, 5, 10, 17], default=17, help="of 64 tokens, in a picture")
    parser.add_argument("--pictures", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4], help="of TRL's passes")
    args = parser.parse_args()

    hardware = detect()
    job = {"objective": "sft", "model": "HuggingFaceTB/SmolVLM-256M-Instruct", "batch_size": args.batch_size}
    job |= {"epochs": EPOCHS, "image_tokens": 64 * args.tiles, "image_side": 512 * math.isqrt(args.tiles)}
    job |= {"device": hardware.kind, "dtype": DTYPE_NAMES[choose_dtype("auto", hardware, "auto")]}
    with tempfile.TemporaryDirectory() as folder:
        rows = []
        for tag in map(json.loads, write_tags(Path(folder), "train", ITEMS, args.pictures).read_text().splitlines()):
            row = {"image": f"{folder}/{tag['image']}", "prompt": [{"role": "user", "content": QUESTION}]}
            rows.append(row | {"completion": [{"role": "assistant", "content": json.dumps(tag["tag"])}]})
        print(compare(job, rows, "Examples", args.batch_size, args.sizes, args.repeats))


if __name__ == "__main__":
    main()
