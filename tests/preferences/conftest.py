import json

import pytest

from tests.support.jobs import Job, write_jsonl

PAIRS = [
    {
        "prompt": f"Count on from here, and be brief about it. What follows {i}? " * (1 + i % 2),
        "chosen": f"number {i + 1}. " * (1 + i % 3),
        "rejected": f"I do not know {i}. " * (1 + i % 2),
    }
    for i in range(10)
]
LABELLED = [
    {"prompt": row["prompt"], "completion": row["rejected" if i % 3 == 1 else "chosen"], "label": i % 3 != 1}
    for i, row in enumerate(PAIRS)
]
OBJECTIVES = ["dpo", "orpo", "simpo", "kto"]


class PreferenceJob(Job):
    """It has no mapping. `given` writes rows that suit an objective, and returns the setting for it."""

    def __init__(self, model, folder):
        super().__init__(model, folder)
        settings = json.loads(self.config.read_text())
        del settings["data"]["prompt"], settings["data"]["response"]
        self.config.write_text(json.dumps(settings))

    def given(self, objective, rows=None):
        write_jsonl(self.data, rows or (LABELLED if objective == "kto" else PAIRS))
        return f"train.objective={objective}"


@pytest.fixture
def job(tiny, tmp_path):
    return PreferenceJob(tiny, tmp_path)
