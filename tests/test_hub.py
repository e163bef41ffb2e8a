"""The real hub client, against a stand-in on the loopback address."""

import errno
import json

import pytest
from huggingface_hub import constants

from minitune import UserError
from minitune.config import Source
from minitune.config.reader import read_config
from minitune.data.files.sources import find_files
from minitune.io.hub import ModelFiles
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


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)


def fetch(kind):
    """The text of a file that is not the first to be asked for."""
    if kind == "model":
        return ModelFiles("owner/tiny").get("tokenizer_config.json").read_text()
    (file,) = find_files("data.train", Source("owner/tiny", "tokenizer_config"))
    return file.fetch().read_text()


@pytest.mark.parametrize("kind", ["model", "data set"])
@pytest.mark.parametrize("request_for", ["listing", "file"])
@pytest.mark.parametrize("status", [429, 500, 503, 520])
def test_a_busy_hub_is_asked_again_and_then_named(hub, no_waiting, capsys, kind, request_for, status):
    hub.failures[request_for] = [status] * 1000
    with pytest.raises(UserError, match=f"owner/tiny could not be fetched: the hub keeps answering {status}"):
        fetch(kind)
    hub.failures[request_for] = [status] * 2
    assert fetch(kind) == (hub.folder / "tokenizer_config.json").read_text()
    assert "cache" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["model", "data set"])
def test_what_is_cached_outlasts_a_busy_hub(hub, no_waiting, capsys, kind):
    text = fetch(kind)
    hub.failures = {"listing": [503] * 1000, "file": [503] * 1000}
    assert fetch(kind) == text
    assert "The hub answered 503, so owner/tiny is read from the cache" in capsys.readouterr().err


def test_a_file_that_was_never_fetched_is_not_taken_for_absent(hub, no_waiting):
    (hub.folder / "chat_template.jinja").write_text("")
    ModelFiles("owner/tiny")
    hub.failures = {"listing": [429] * 1000, "file": [429] * 1000}
    files = ModelFiles("owner/tiny")
    assert files.find("added_tokens.json") is None
    with pytest.raises(UserError, match="keeps answering 429"):
        files.find("chat_template.jinja")


def test_one_failure_does_not_bring_back_an_older_commit(hub, no_waiting):
    ModelFiles("owner/tiny")
    hub.commit, hub.failures["file"] = "f" * 40, [503]
    edit_config(hub.folder, note="newer")
    files = ModelFiles("owner/tiny")
    assert files.revision == hub.commit and "newer" in files.config.read_text()


def test_a_data_sets_revision(hub, monkeypatch):
    def text_at(revision):
        (file,) = find_files("data.train", Source("owner/tiny", revision=revision))
        return file.fetch().read_text()

    hub.tags = {"v1": "1" * 40}
    hub.folder.with_name("v1").mkdir()
    (hub.folder.with_name("v1") / "train.txt").write_text("old")
    (hub.folder / "train.txt").write_text("new")
    assert [text_at(revision) for revision in ("v1", "1" * 40, None)] == ["old", "old", "new"]
    with pytest.raises(UserError, match=r"data\.train: owner/tiny has no revision v9"):
        text_at("v9")
    for local in (hub.folder, hub.folder / "train.txt", hub.folder / "*.txt"):
        with pytest.raises(UserError, match="revision is for a data set on the hub"):
            find_files("data.train", Source(str(local), revision="v1"))

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [text_at("v1"), text_at(None)] == ["old", "new"]


def test_the_same_command_resumes_a_run_on_a_named_branch(hub, job, capsys):
    settings = ["model.name=owner/tiny", "model.revision=main"]
    assert job.exit_code(*settings, "train.max_time=0.001s") == 0
    assert "another model.revision" in job.refusal(capsys, *settings, "model.revision=v2")
    assert job.exit_code(*settings) == 0 and len(job.metrics("loss")) == 3


def test_a_refusal_by_the_hub_names_the_token(hub):
    hub.failures = {"listing": [403] * 9, "file": [403] * 9}
    with pytest.raises(UserError, match=r"answers 403. Check that your token \(HF_TOKEN"):
        ModelFiles("owner/tiny")
