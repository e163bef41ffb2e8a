"""The real hub client, against a stand-in on the loopback address."""

import errno
import json

import pytest
from huggingface_hub import constants

from minitune.config.reader import read_config
from tests.support.checkpoints import edit_config
from tests.support.hub import COMMIT


def test_only_what_is_needed_is_fetched_once_and_the_commit_is_recorded(hub, job, capsys, monkeypatch):
    job.train("model.name=owner/tiny")
    assert "out of reach" not in capsys.readouterr().err
    assert read_config(job.output / "config.yaml").model.revision == COMMIT
    assert json.loads((job.output / "adapter" / "adapter_config.json").read_text())["revision"] == COMMIT
    losses = job.metrics("loss")
    job.train("model.name=owner/tiny", f"model.revision={COMMIT}")
    assert sorted(hub.fetched) == ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    job.train("model.name=owner/tiny")
    assert job.metrics("loss") == losses and "is read from the cache" in capsys.readouterr().err
    assert "is not in the cache" in job.refusal(capsys, "--restart", "model.name=owner/other")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.name=owner/gated"], "is gated. Accept its terms at https://huggingface.co/owner/gated"),
        (["model.name=owner/tinny"], "model.name: owner/tinny is neither a folder nor on the hub. Check the spelling"),
        (["model.name=not a name"], "Check the spelling"),
        (["model.revision=v9"], "has no revision v9"),
        (["model.adapter=owner/tiny"], "model.adapter: owner/tiny has no adapter_config.json"),
        (["lora.targets=qproj"], "matches nothing"),
        (["data.max_length=2"], "nothing would be learned"),
    ],
)
def test_refusals_come_before_the_weights(hub, job, capsys, overrides, message):
    assert message in job.refusal(capsys, "model.name=owner/tiny", *overrides)
    assert "model.safetensors" not in hub.fetched


def test_an_index_that_does_not_fit_is_refused_before_any_shard(hub, job, capsys):
    (hub.folder / "model.safetensors").rename(hub.folder / "one.safetensors")
    (hub.folder / "model.safetensors.index.json").write_text("{}")
    edit_config(hub.folder, "model.safetensors.index.json", weight_map={"lm_head.weight": "one.safetensors"})
    assert "embed_tokens.weight is missing" in job.refusal(capsys, "model.name=owner/tiny")
    assert "one.safetensors" not in hub.fetched


def test_a_gguf_repository(hub, job, capsys):
    (hub.folder / "config.json").rename(hub.folder / "tiny.Q4_K_M.gguf")
    assert "is in GGUF" in job.refusal(capsys, "model.name=owner/tiny")


def test_a_full_disk(hub, job, capsys, monkeypatch):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr("huggingface_hub.file_download.http_get", full)
    assert "does not fit on the disk. Free some space" in job.refusal(capsys, "model.name=owner/tiny")
