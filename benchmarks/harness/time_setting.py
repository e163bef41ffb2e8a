"""Times one of settings.py's, in a process of its own. What it has found is on the disk after each work.

cd benchmarks && python -m harness.time_setting REQUEST.json ANSWER.json
"""

import json
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from trainers import ALPHA, RANK

import minitune
from harness.random_model import write_any_family
from harness.settings import SETTINGS, Work
from minitune.allocator import peak_memory
from minitune.hardware import DTYPES

WARM_UP = 1
TIMED = 3
PROMPT_TOKENS = 256


def time_work(trainer: minitune.Trainer, work: Work) -> dict[str, Any]:
    """Both kinds of step end by reading a number from the device, so its work is done by then."""
    rng = np.random.default_rng(0)
    length = PROMPT_TOKENS if work.samples else work.length
    device = trainer.ranks.device
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)

    speeds = []
    for _ in range(WARM_UP + TIMED):
        texts = rng.integers(256, size=(work.examples, length))
        examples = [minitune.Example(text, np.full(length, not work.samples)) for text in texts]
        started = time.perf_counter()
        if work.samples:
            n_tokens = sum(group.n_supervised for group in trainer.sample(examples, n=1, max_tokens=work.length))
        else:
            n_tokens = int(trainer.forward_backward(examples)["tokens"])
            trainer.optim_step(lr=1e-6)
        speeds.append(n_tokens / (time.perf_counter() - started))
    return {"speed": median(speeds[WARM_UP:]), "peak": peak_memory(device)}


def main(request: dict[str, Any], answer: Path) -> None:
    setting = SETTINGS[request["stage"]]
    if request["device"] != "cuda":
        setting = setting.in_miniature()
    folder = answer.parent / "model"
    write_any_family(folder, setting.config, DTYPES[request["dtype"]], request["device"])

    trained = [work for work in setting.works if not work.samples]
    longest = max(work.length for work in trained)
    most_examples = max(work.examples * work.length for work in trained) // longest or 1  # of that length, in a step
    config = {
        "model": {"name": str(folder), "dtype": request["dtype"]},
        "lora": {} if "train.method=full" in setting.overrides else {"rank": RANK, "alpha": ALPHA},
        "data": {"max_length": longest},
        "train": {"batch_size": most_examples, "device": request["device"]},
    }
    trainer = minitune.Trainer(config, *setting.overrides)
    layout = trainer.planned.plan.layout.describe(trainer.model.spec.layers)
    found: dict[str, Any] = {"layout": f"{layout}; {trainer.model.backend}", "works": []}
    for work in setting.works:
        found["works"].append(time_work(trainer, work) | {"name": str(work), "published": work.published})
        answer.write_text(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
