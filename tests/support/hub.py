"""A stand-in for the hub on the loopback address. It serves one folder, as a model and as a data set."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

COMMIT = "0123456789" * 4


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.split("?")[0].strip("/").split("/")
        parts = parts[1:] if parts[0] == "datasets" else parts
        listing = parts[0] == "api"
        repository, revision = (parts[3], parts[5:6] or ["main"]) if listing else (parts[1], parts[3:4])
        failures = self.server.failures["listing" if listing else "file"]
        if failures:
            return self.reply(failures.pop(0))
        if repository != "tiny":
            return self.reply(401, **{"X-Error-Code": "GatedRepo" if repository == "gated" else "RepoNotFound"})
        if revision[0] not in ("main", self.server.commit, *self.server.tags, *self.server.tags.values()):
            return self.reply(404, **{"X-Error-Code": "RevisionNotFound"})
        commit, folder = self.server.commit, self.server.folder
        for tag, tagged in self.server.tags.items():
            if revision[0] in (tag, tagged):
                commit, folder = tagged, folder.with_name(tag)
        path = folder / "/".join(parts[4:])
        names = [file.relative_to(folder).as_posix() for file in folder.rglob("*.*")] if listing else []
        if listing and parts[4:5] == ["tree"]:
            files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            return self.reply(200, json.dumps(files).encode())
        if listing:
            files = [{"rfilename": name} for name in names[:1000]]  # as the hub lists only some of very many
            return self.reply(
                200,
                json.dumps(
                    {"id": "owner/tiny", "sha": commit, "siblings": files, "cardData": self.server.card}
                ).encode(),
            )
        if not path.exists():
            return self.reply(404, **{"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.fetched.append(path.name)
        return self.reply(200, path.read_bytes(), commit, ETag=f'"{hashlib.sha1(path.read_bytes()).hexdigest()}"')

    do_HEAD = do_GET

    def reply(self, status, body=b"", commit=COMMIT, **headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": commit, "Content-Length": str(len(body))}).items():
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
        server.card, server.commit = None, COMMIT
        server.tags = {}  # a tag -> its commit. Its files are in a folder of that name, beside `folder`.
        server.failures = {"listing": [], "file": []}  # the statuses that the next such requests get
        for name in ("pytorch_model.bin", "tokenizer.model", "model.onnx", "modeling.py"):
            (server.folder / name).write_text("not needed")
        server.handle_error = lambda *_: None  # a client that hangs up would be reported in the next test
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
