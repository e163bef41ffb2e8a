"""Whole runs, as a user starts them."""

import json

from safetensors.torch import load_file

from minitune.cli import main
from minitune.config.reader import read_config
from minitune.data.dataset import load_dataset
from minitune.weights.source import ModelSource

ROWS = [
    {"question": f"What follows {i}? " * (1 + i % 3), "answer": f"number {i + 1}. " * (1 + i % 4)} for i in range(10)
]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


class Job:
    def __init__(self, model, folder):
        self.folder, self.output, self.config = folder, folder / "run", folder / "job.yaml"
        self.data = write_jsonl(folder / "train.jsonl", ROWS)
        settings = {
            "model": {"name": str(model), "dtype": "fp32"},
            "lora": {"rank": 4, "alpha": 8},
            "data": {"train": str(self.data), "eval": str(self.data), "prompt": "{question}", "response": "{answer}"},
            "train": {"batch_size": 4, "steps": 3, "lr": 0.01, "device": "cpu"},
            "output": str(self.output),
        }
        self.config.write_text(json.dumps(settings, indent=1))

    def exit_code(self, *overrides):
        return main(["train", "--config", str(self.config), *overrides])

    def train(self, *overrides):
        """Runs from the start, and returns the saved tensors."""
        assert self.exit_code("--restart", *overrides) == 0
        return self.saved()

    def saved(self):
        paths = [*self.output.glob("adapter/*.safetensors"), *self.output.glob("model/*.safetensors")]
        assert paths
        return {name: tensor.clone() for path in paths for name, tensor in load_file(path).items()}

    def examples(self, path=None, part="train"):
        source = ModelSource(config := read_config(path or self.config))
        return getattr(load_dataset(config.data, source.encoder(), config.train.seed), part)

    def metrics(self, key):
        lines = map(json.loads, (self.output / "metrics.jsonl").read_text().splitlines())
        return [line[key] for line in lines if key in line]

    def refusal(self, capsys, *overrides, code=2):
        """The one message that the run ends with."""
        capsys.readouterr()
        assert self.exit_code(*overrides) == code
        captured = capsys.readouterr()
        assert captured.out == "" and "Traceback" not in captured.err
        return captured.err[captured.err.index("error: ") :]
