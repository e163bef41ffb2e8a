import json
import shutil

import pytest

from tests.support import rewards
from tests.support.jobs import Job, write_jsonl
from tests.support.tiny import write_model, write_tokenizer

PROMPTS = [
    {"prompt": f"Count on from here, and be brief. What follows {i}?", "answer": i + 1, "level": i} for i in range(6)
]


class GrpoJob(Job):
    """Its model stops at any of 24 more tokens, so that some answers end and some are cut off."""

    def __init__(self, model, folder):
        super().__init__(model, folder)
        write_jsonl(self.data, PROMPTS)
        self.rewards = folder / "rewards.py"
        shutil.copy(rewards.__file__, self.rewards)
        settings = json.loads(self.config.read_text())
        settings["data"] = {"train": str(self.data)}
        settings["train"]["objective"] = "grpo"
        settings["grpo"] = {"rewards": [f"{self.rewards}:evenness"], "samples": 4, "max_tokens": 8}
        self.config.write_text(json.dumps(settings))

    def rollouts(self):
        return [json.loads(line) for line in (self.output / "rollouts.jsonl").read_text().splitlines()]


STOPS = list(range(304, 328))


def with_stops(folder):
    write_tokenizer(folder, special=["<|turn|>", "<|end|>", *(f"<|stop{i}|>" for i in STOPS)])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    return folder


@pytest.fixture(scope="session")
def stopping(tmp_path_factory):
    return with_stops(write_model(tmp_path_factory.mktemp("stopping")))


@pytest.fixture
def job(stopping, tmp_path):
    return GrpoJob(stopping, tmp_path)
