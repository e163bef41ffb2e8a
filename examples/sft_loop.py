"""Supervised fine-tuning as a loop of your own. It takes the same steps as `python train.py`.

    python examples/sft_loop.py quickstart [key=value ...]
    torchrun --nproc-per-node 2 examples/sft_loop.py quickstart

The trainer holds the model and its optimizer. Which rows a step takes, and at what rate, is up to the loop.
This one reads data.train as one JSONL file, and holds none of it out.
"""

import json
import sys
from pathlib import Path

import minitune


def main(config: str, *overrides: str) -> None:
    trainer = minitune.Trainer(config, "output=runs/sft-loop", *overrides)
    with Path(trainer.config.data.train).open(encoding="utf-8") as lines:  # JSONL
        rows = [json.loads(line) for line in lines if line.strip()]
    examples = trainer.encode(rows)

    for step in minitune.Schedule(trainer.config.train, examples).steps():  # it shuffles, warms up and decays
        metrics = trainer.forward_backward(step.examples)
        trainer.optim_step(step.lr)
        if trainer.ranks.is_main:
            print(f"step {step.number}: loss {metrics['loss']:.6f}")

    trainer.save(trainer.config.output)


if __name__ == "__main__":
    main(*sys.argv[1:])
