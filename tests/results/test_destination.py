"""Where an export goes: whole or not at all, and with nothing of the user's lost."""

import errno
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

import minitune
from minitune import RunError, UserError
from minitune.export.merge import Merger
from minitune.io.atomic import PARTIAL, atomic_folder, discard, write_text
from minitune.weights import write
from tests.support.checkpoints import edit_config

USERS = {"notes.txt": "a", "model.gguf": "b", "evals/config.json": "c", "additional_chat_templates/notes.md": "d"}


@pytest.fixture
def model(tiny):
    return minitune.load(tiny)


@pytest.fixture
def never_merges(monkeypatch):
    return lambda: monkeypatch.setattr(Merger, "merged", lambda *_: pytest.fail("it was not refused before the merge"))


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def encoded(files):
    return {name: text.encode() for name, text in files.items()}


def test_overwriting_replaces_all_of_the_model_and_nothing_else(model, tiny, tmp_path, monkeypatch, capsys):
    fresh, to = contents(model.export(tmp_path / "fresh")), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(write, "SHARD_BYTES", 50_000)
        minitune.load(tiny, "data.system=Earlier.").export(to)
    stale = ["tokenizer.model", "added_tokens.json", "chat_template.jinja", "additional_chat_templates/a.jinja", "m.py"]
    put(to, USERS | dict.fromkeys(stale, "stale"))
    edit_config(to, auto_map={"AutoModel": "m.Model"})
    assert contents(model.export(to, overwrite=True)) == fresh | encoded(USERS)

    edited = {"README.md": (to / "README.md").read_text() + "My results."}
    put(to, edited)
    for _ in range(2):
        assert contents(model.export(to, overwrite=True)) == fresh | encoded(USERS | edited)
        assert "README.md is not as an export wrote it, so it is kept" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["adapter_config.json", "mine.safetensors", "pytorch_model.bin", "vocab.json/a"])
def test_what_would_be_loaded_with_the_new_model_is_refused_and_kept(name, model, tmp_path, never_merges):
    put(model.export(tmp_path / "out"), {name: "mine"})
    before = contents(tmp_path)
    never_merges()
    with pytest.raises(UserError, match="is no part of an export"):
        model.export(tmp_path / "out", overwrite=True)
    assert contents(tmp_path) == before


def test_a_folder_that_exists_is_never_renamed_and_its_parent_is_not_written(model, tmp_path, monkeypatch):
    """As a mount point needs, and a folder in a read-only one."""
    fresh, disk = contents(model.export(tmp_path / "fresh")), tmp_path / "mnt" / "disk"
    (disk / "lost+found").mkdir(parents=True)
    (tmp_path / "link").symlink_to(disk)
    os.utime(disk.parent, (0, 0))
    inode = disk.stat().st_ino
    monkeypatch.chdir(disk)
    assert contents(model.export(".")) == contents(model.export(tmp_path / "link", overwrite=True)) == fresh
    assert (disk.stat().st_ino, disk.parent.stat().st_mtime) == (inode, 0) and (tmp_path / "link").is_symlink()
    assert {path.name for path in disk.iterdir()} == {*fresh, "lost+found"}


def test_the_current_folder_does_not_overlap_a_base_on_the_hub(hub, job, tmp_path, monkeypatch):
    job.train("model.name=owner/tiny")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert "\nbase_model: owner/tiny\n" in (minitune.load(job.output).export(".") / "README.md").read_text()


def test_what_cannot_work_is_refused_before_the_merge_with_its_cause(model, tmp_path, monkeypatch, never_merges):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    never_merges()
    put(tmp_path, {"file": "a", "notes/config.json": "mine"})
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    causes = {
        "file": "not a folder",
        "file/a/b": "not a folder",
        "loop": "not a folder",
        "notes": "no model to replace",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            model.export(tmp_path / name, overwrite=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="MiB free"):
        model.export(tmp_path / "out")
    monkeypatch.setattr(tempfile, "mkdtemp", read_only)
    with pytest.raises(UserError, match=r"cannot write in .* \(Read-only file system\)"):
        model.export(tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["file", "loop", "notes"]


@pytest.mark.parametrize("failing", [0, 3, 9, 13])
def test_a_failure_while_the_files_change_places_leaves_the_old_model(failing, model, tiny, tmp_path, monkeypatch):
    to = minitune.load(tiny, "model.dtype=bf16").export(tmp_path / "out")
    before, rename, renamed = contents(to), Path.rename, []

    def fails_once(path, target):
        renamed.append(path)
        if len(renamed) == failing + 1:
            raise OSError(errno.EIO, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", fails_once)
    with pytest.raises(RunError, match=r"Input/output error\)\. Make sure"):
        model.export(to, overwrite=True)
    assert contents(to) == before and renamed[0].name == "config.json"


def test_only_what_a_killed_export_left_is_cleared(model, tmp_path):
    fresh, users = contents(model.export(tmp_path / "fresh")), {"out.partial/a": "mine", "out.old/a": "mine"}
    put(tmp_path, users | {f"out{PARTIAL}/new/model-00001-of-00002.safetensors": "half"})
    with FileLock(tmp_path / f"out{PARTIAL}" / "lock"), pytest.raises(UserError, match="another process is exporting"):
        model.export(tmp_path / "out")
    to = model.export(tmp_path / "out")
    assert contents(to) == fresh and encoded(users).items() <= contents(tmp_path).items()

    (to / "config.json").unlink()  # killed before its last move
    put(to, {f"export{PARTIAL}/new/config.json": "{}", f"export{PARTIAL}/old/model.safetensors": "old"})
    assert contents(model.export(to)) == fresh and not [*tmp_path.rglob(f"*{PARTIAL}")]


def test_no_write_touches_a_partial_that_is_not_ours(tmp_path):
    users = {"a.txt.partial": "mine", "folder.partial/a": "mine"}
    put(tmp_path, users | {f"a.txt{PARTIAL}": "half", f"folder{PARTIAL}/half": "half"})
    write_text(tmp_path / "a.txt", "whole")
    with atomic_folder(tmp_path / "folder") as folder:
        put(folder, {"b": "whole"})
    assert contents(tmp_path) == encoded(users | {"a.txt": "whole", "folder/b": "whole"})
    discard(tmp_path / "folder")
    assert contents(tmp_path) == encoded(users | {"a.txt": "whole"})
