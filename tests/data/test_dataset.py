"""Sources, the token cache, the report and the preview."""

import gzip
import json
import os
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from minitune import RunError, UserError
from minitune.cli import main
from minitune.config import DataConfig, Source
from minitune.data import cache, prepare
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.io.hub import ModelFiles
from tests.data.helpers import chat
from tests.support.checkpoints import edit_config
from tests.support.jobs import write_jsonl


def texts(reader, sources, key="train"):
    config = DataConfig(**{"train": str(reader.path)} | {key: sources})
    return [reader.text(e).removesuffix("</s>") for e in getattr(reader.load(config), key)]


def write(folder, files):
    for name, rows in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / name, [{"text": text} for text in rows])
    return folder


def test_a_folder_a_glob_and_a_list(reader, tmp_path, capsys):
    folder = write(
        tmp_path / "d", {"p10.jsonl": "c", "p2.jsonl": "ab", ".hidden.jsonl": "x", "README.md": "x", "a.png": "x"}
    )
    (folder / "sub").mkdir()
    (folder / "sub" / "q.csv.gz").write_bytes(gzip.compress(b"text\nd\n"))
    assert texts(reader, str(folder)) == list("abcd") and "1 file of no data format" in capsys.readouterr().err
    assert texts(reader, f"{folder}/p*.jsonl") == list("abc") and texts(reader, f"{folder}/**/*.gz") == ["d"]
    assert texts(
        reader, (Source(f"{folder}/p10.jsonl"), Source(str(folder), limit=3), Source(str(folder), limit=1))
    ) == list("cabca")


def test_a_folders_test_split_is_not_trained_on(reader, tmp_path, capsys):
    folder = write(tmp_path / "d", {"en/train-0.jsonl": "a", "en/test.jsonl": "b", "fr/train.jsonl": "c"})
    write_jsonl(reader.path, [{"text": "z"}])
    assert (
        texts(reader, str(folder)) == ["a", "c"] and "the train split, which is 2 of its 3" in capsys.readouterr().err
    )
    assert texts(reader, str(folder), "eval") == texts(reader, (Source(str(folder), split="test"),)) == ["b"]
    assert texts(reader, (Source(str(folder), subset="fr"),)) == ["c"]
    for source, message in [
        (Source(str(folder), split="trian"), "has no split trian.*Did you mean train"),
        (Source(str(folder), subset="de"), "has no subset de. Choose from: en, fr"),
        (Source(str(reader.path), split="train"), "subset and split are for a folder"),
        (Source(f"{folder}/*.csv"), "there is no file"),
    ]:
        with pytest.raises(UserError, match=message):
            texts(reader, (source,))


def test_a_data_set_on_the_hub(reader, hub, monkeypatch):
    write(hub.folder, {"a/0.jsonl": "ab", "a/1.jsonl": "c", "a/held.jsonl": "d", "b/train.jsonl": "e"})
    splits = [{"split": "train", "path": "a/[01].*"}, {"split": "test", "path": ["a/held*"]}]
    hub.card = {"configs": [{"config_name": "main", "data_files": splits}, {"config_name": "more", "data_dir": "b"}]}
    write_jsonl(reader.path, [{"text": "z"}])
    assert texts(reader, (Source("owner/tiny", "main", limit=2),)) == ["a", "b"] and hub.fetched == ["0.jsonl"]
    assert texts(reader, (Source("owner/tiny", "main"),)) == list("abc")
    assert texts(reader, (Source("owner/tiny", "main"),), "eval") == ["d"]
    assert texts(reader, (Source("owner/tiny", "more", "train"),)) == ["e"]
    for name, message in [
        ("tiny", "several subsets.*main, more"),
        ("gated", "is gated"),
        ("tinny", "Check the spelling"),
    ]:
        with pytest.raises(UserError, match=f"data.train: owner/{name} .*{message}"):
            texts(reader, f"owner/{name}")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert texts(reader, (Source("owner/tiny", "main", limit=3),)) == list("abc")


def cached():
    return sorted(path.name for path in (Path(os.environ["MINITUNE_CACHE"]) / "tokens").iterdir())


def test_a_second_start_reads_the_cache_and_says_the_same(reader, capsys, monkeypatch):
    first = reader.read([chat("a", "b") | {"id": 1}, chat("c", "d" * 50)], max_length=30)
    said = capsys.readouterr().err
    monkeypatch.setattr(prepare.Preparer, "of_source", None)
    second = reader.read(max_length=30)
    assert capsys.readouterr().err == said and "dropped" in said and isinstance(second.tokens, np.memmap)
    assert [(reader.spans(e), e.source) for e in second] == [(reader.spans(e), e.source) for e in first]


def test_whatever_changes_the_tokens_changes_the_key(reader, tiny, tmp_path):
    reader.read([chat("a", "b")])
    manifest = reader.path.stat()
    write_jsonl(reader.path, [chat("a", "c")])  # the same size, and below, the same time
    os.utime(reader.path, ns=(manifest.st_atime_ns, manifest.st_mtime_ns))
    assert reader.spans(reader.read()[0]) == ["c<|end|>"]
    template = tmp_path / "t.jinja"
    for ending in ("</s>", "<|end|>"):
        template.write_text("{% for m in messages %}{{ m.content }}" + ending + "{% endfor %}")
        assert reader.spans(reader.read(chat_template=str(template))[0]) == ["c" + ending]
    for settings in ({"system": "s"}, {"supervise": "all"}, {"max_length": 99}, {"too_long": "error"}):
        reader.read(**settings)
    reader.tokenizer = Tokenizer(ModelFiles(str(tiny)), ["new"])
    reader.read()
    edit_config(shutil.copytree(tiny, tmp_path / "other"), "tokenizer_config.json", add_bos_token=True)
    reader.tokenizer = Tokenizer(ModelFiles(str(tmp_path / "other")))
    reader.read()
    assert len(cached()) == 10


def test_a_failure_leaves_no_cache_and_a_damaged_one_is_made_again(reader, monkeypatch):
    with pytest.raises(UserError):
        reader.read([chat("a", "b")] * 2000 + [chat("a")])
    with monkeypatch.context() as patch, pytest.raises(RunError, match="set MINITUNE_CACHE"):
        patch.setattr(os, "fsync", lambda _: os.write(-1, b""))
        reader.read([chat("a", "b")])
    assert cached() == []
    for name in ("tokens.bin", "index.bin", "about.json"):
        (reader.read().folder / name).write_bytes(b"cut")
        assert reader.spans(reader.read()[0]) == ["b<|end|>"] and len(cached()) == 1


def test_a_second_writer_waits_and_reuses_the_firsts_work(reader, monkeypatch):
    (example,) = reader.read([{"text": "a"}])
    folder, writing, waiting = cache.entry_folder("key"), threading.Event(), threading.Event()
    monkeypatch.setattr(cache.logger, "info", lambda _: waiting.set())

    def slowly():
        writing.set()
        assert waiting.wait(60)
        yield example, []

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(cache.write_cache, folder, slowly(), [], lambda _: {"by": "first"})
        assert writing.wait(60)
        second = cache.write_cache(folder, [(example, [])] * 2, [], lambda _: {"by": "second"})
    assert first.result().about["by"] == second.about["by"] == "first" and len(second) == 1


def test_what_a_killed_process_left_is_removed_and_a_live_ones_work_is_not(reader):
    for name in ("killed", "live"):
        cache.entry_folder(f"{name}.partial").mkdir()
        (cache.entry_folder(f"{name}.partial") / "tokens.bin").write_bytes(b"half")
    with cache._lock(cache.entry_folder("live")):
        entry = reader.read([{"text": "a"}]).folder
    assert cached() == [entry.name, "live.partial"]


def test_a_cache_that_cannot_be_written_is_done_without(reader, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MINITUNE_CACHE", str(tmp_path / "file"))
    assert reader.text(reader.one({"text": "a"})) == "a</s>" and "cannot be written" in capsys.readouterr().err


@pytest.mark.slow
def test_memory_does_not_grow_with_the_data(reader):
    def peak(count):
        reader.path.write_text(json.dumps([{"text": f"{i} " + "one two " * 250} for i in range(count)]))
        tracemalloc.start()
        assert len(reader.read()) == count
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak(12_000) < 1.2 * peak(3000)


def test_the_report(reader, tmp_path, capsys):
    write_jsonl(reader.path, [{"text": "#" * n} for n in (*range(1, 99), 4, 4)])
    held_out = write_jsonl(tmp_path / "eval.jsonl", [{"text": "%%%"}, {"text": "##"}])
    reader.load(DataConfig(str(reader.path), str(held_out)))
    assert capsys.readouterr().err.replace(f"{tmp_path}/", "").splitlines() == [
        "train: 100 examples, 4,959 tokens, 4,859 supervised (98%)",
        "  lengths: shortest 2, p50 49, p90 89, p99 98, longest 99",
        "  duplicates: 2, all kept. The first, rows.jsonl:99, repeats rows.jsonl:4.",
        "eval: 2 examples, 7 tokens, 5 supervised (71%)",
        "  lengths: shortest 3, p50 3, p90 4, p99 4, longest 4",
        "  overlap: train also has 1 of the 2 eval examples, which flatters the eval loss. "
        "The first, eval.jsonl:2, equals rows.jsonl:2.",
    ]


def test_preview_needs_no_weights(job, tiny, capsys, monkeypatch):
    weightless = shutil.copytree(tiny, job.folder / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))

    def preview(*arguments):
        assert main(["preview", "--config", str(job.config), f"model.name={weightless}", *arguments]) == 0
        return capsys.readouterr().out

    lines = [json.loads(line) for line in preview("--json").splitlines()]
    text = "<s><|turn|>user\nWhat follows 0? <|end|>\n<|turn|>assistant\nnumber 1. <|end|>\n"
    tokens = Tokenizer(ModelFiles(str(tiny))).encode(text)
    assert lines[0] == {"source": f"{job.data}:1", "text": text, "tokens": tokens, "supervised": ["number 1. <|end|>"]}
    assert [line["source"] for line in lines] == [f"{job.data}:{n}" for n in range(1, 11)]
    assert (
        len(preview("--limit", "2", "--json").splitlines())
        == len(preview("--json", "--eval", "data.eval=0.2").splitlines())
        == 2
    )

    assert preview().count("\n--- ") == 3 and "assistant\n[[number 1. <|end|>]]\n" in preview("--limit", "1")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    shown = preview("data.system=\x1b[2J")
    assert "\x1b[1;32mnumber 1. <|end|>\x1b[0m" in shown and "\x1b[2J" not in shown and not job.output.exists()
