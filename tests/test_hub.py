"""The real hub client, against a stand-in on the loopback address."""

import errno
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from minitune.config_reader import read_config
from tests.support.checkpoints import edit_config

COMMIT = "0123456789" * 4


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.split("?")[0].strip("/").split("/")
        listing = parts[0] == "api"
        repository, revision = (parts[3], parts[5:6] or ["main"]) if listing else (parts[1], parts[3:4])
        path = self.server.folder / "/".join(parts[4:])
        if repository != "tiny":
            return self.reply(401, **{"X-Error-Code": "GatedRepo" if repository == "gated" else "RepoNotFound"})
        if revision[0] not in ("main", COMMIT):
            return self.reply(404, **{"X-Error-Code": "RevisionNotFound"})
        if listing:
            files = [{"rfilename": file.name} for file in self.server.folder.iterdir()]
            return self.reply(200, json.dumps({"id": "owner/tiny", "sha": COMMIT, "siblings": files}).encode())
        if not path.exists():
            return self.reply(404, **{"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.fetched.append(path.name)
        return self.reply(200, path.read_bytes(), ETag=f'"{hashlib.sha1(path.read_bytes()).hexdigest()}"')

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetched = shutil.copytree(tiny, tmp_path / "served"), []
        for name in ("pytorch_model.bin", "tokenizer.model", "model.onnx", "modeling.py"):
            (server.folder / name).write_text("not needed")
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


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
    assert "does not fit on the disk (config.json). Free some space" in job.refusal(capsys, "model.name=owner/tiny")
