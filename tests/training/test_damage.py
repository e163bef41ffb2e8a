"""What is read back is checked: checkpoints and metrics.jsonl, damaged in each way that a disk or a copy can."""

import json
import os
import shutil
import zlib

import pytest

from minitune.cli import main
from minitune.store.checkpoint import Checkpoints, Progress
from minitune.store.metrics_file import MetricsFile
from minitune.weights import write
from tests.support import ON_CPU, ROOT, assert_all_close
from tests.support.checkpoints import edit_config

JOB = "train.steps=4", "lora.dropout=0.2", "lora.rank=16", "train.save_every=1"
ONE_STEP = "train.max_time=0.000001s"


def zero(path, start, length):
    data = path.read_bytes()
    end = min(start + length, len(data))
    path.write_bytes(data[:start] + bytes(end - start) + data[end:])


def zero_the_middle(path):
    zero(path, path.stat().st_size // 2, 2**16)


def cut(path):
    path.write_bytes(path.read_bytes()[:-5])


def take_two_steps(job, *settings):
    """Returns the two checkpoints."""
    assert [job.exit_code(*JOB, *settings, ONE_STEP, *flag) for flag in (["--restart"], [])] == [0, 0]
    return sorted((job.output / "checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_any_damage_to_any_file_is_noticed(job, monkeypatch, capsys):
    monkeypatch.setattr(write, "SHARD_BYTES", 200_000)
    _, newest = take_two_steps(job)
    checkpoints = Checkpoints(newest.parent, ON_CPU)
    whole = contents(newest)
    stored = json.loads(whole[newest / "state.json"])
    others = {path.name: data for path, data in whole.items() if path.name != "state.json"}
    assert len(others) > 2 and stored["format"] == 4
    assert stored["files"] == {name: {"bytes": len(data), "crc32": zlib.crc32(data)} for name, data in others.items()}

    for path, data in whole.items():
        for damage in (zero_the_middle, cut, lambda path: zero(path, 0, 2**16), lambda path: path.unlink()):
            damage(path)
            capsys.readouterr()
            assert checkpoints.latest().step == 1
            assert f"{newest} is damaged, and is not used ({path.name}" in capsys.readouterr().err
            path.write_bytes(data)
    assert checkpoints.latest().step == 2
    edit_config(newest, "state.json", calm_steps=7)
    assert checkpoints.latest().step == 1


NOT_STATES = [b"{}", b"[]", b"null", b"", b"\xff\xfe\x00", b"step: 1", b"[" * 100_000, b'{"format": 2}']
WRONG_VALUES = [{"format": value} for value in (None, "2", 0, True, [2], 3)]
WRONG_VALUES += [{"step": value} for value in ("2", None, 2.5, -1, 7)]
WRONG_VALUES += [{"data": {}}, {"data": []}, {"loss_scale": "high"}, {"loss_scale": -1}, {"metrics_bytes": None}]
WRONG_VALUES += [{"token_ids": {"head_rows": "a"}}, {"optimizer": {"state": 1}}, {"calm_steps": {}}, {"other": 1}]


def test_a_state_with_no_checksum_is_checked_by_its_types(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-2/stopped/checkpoints", tmp_path / "checkpoints")
    newest = shutil.copytree(folder / "step-000000001", folder / "step-000000002")
    edit_config(newest, "state.json", step=2)
    state = json.loads((newest / "state.json").read_text())
    assert Checkpoints(folder, ON_CPU).latest().step == 2
    for text in NOT_STATES + [json.dumps(state | wrong).encode() for wrong in WRONG_VALUES]:
        (newest / "state.json").write_bytes(text)
        assert Checkpoints(folder, ON_CPU).latest().step == 1, text[:200]
        assert "2 is damaged, and is not used (state.json" in capsys.readouterr().err


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    "layout", [[], pytest.param(["train.devices=2", "train.shard=all"], marks=pytest.mark.slow)], ids=["one", "two"]
)
def test_the_checkpoint_before_gives_the_same_result_and_is_not_pushed_out(job, layout):
    expected, losses = job.train(*JOB, *layout), job.metrics("loss")
    first, second = take_two_steps(job, *layout)
    copy = shutil.copytree(first, first.with_name("step-000000001-mine"))
    zero_the_middle(second / "model.safetensors")
    assert job.exit_code(*JOB, *layout, "train.save_every=100") == 0
    assert_all_close(job.saved(), expected, 0)
    assert job.metrics("loss") == losses
    assert sorted(first.parent.iterdir()) == [first, copy, first.with_name("step-000000004")]


def test_the_other_commands_fall_back_too_and_with_none_left_nothing_is_deleted(job, capsys):
    first, second = take_two_steps(job, "train.eval_every=1")
    zero_the_middle(second / "model.safetensors")
    capsys.readouterr()
    assert main(["eval", str(job.output), "--json"]) == 0
    out, err = capsys.readouterr()
    assert "2 is damaged" in err and "checkpoint after step 1" in err
    assert json.loads(out)["tuned"]["loss"] == pytest.approx(job.metrics("eval_loss")[1], rel=1e-5)

    (first / "state.json").write_text("{}")
    before = contents(job.output)
    assert "no checkpoint can be read. Restore one from a copy" in job.refusal(capsys, *JOB)
    for command, *flags in (["generate", "--prompt", "Hi"], ["eval"], ["export", "--to", str(job.folder / "merged")]):
        assert main([command, str(job.output), *flags]) == 2 and "--restart" in capsys.readouterr().err
    assert contents(job.output) == before


def line_of(step):
    numbers = dict.fromkeys(["loss", "lr", "grad_norm", "tokens", "seconds", "peak_memory_bytes"], 1)
    return json.dumps({"step": step} | numbers).encode() + b"\n"


def test_metrics_cut_or_zeroed_anywhere_end_as_the_lines_that_were_spared(tmp_path, capsys):
    path, size = tmp_path / "metrics.jsonl", len(line_of(1))
    whole = b"".join(map(line_of, range(1, 5)))
    progress = Progress(3, None, 0, 3 * size, {}, {})
    for start in range(0, len(whole), 7):
        for end in (start + 30, start + size, len(whole)):
            path.write_bytes(whole[:start] if end == len(whole) else whole[:start] + bytes(end - start) + whole[end:])
            # A line needs all its bytes but for its newline.
            spared = [step for step in (1, 2, 3) if step * size - 1 <= start or (step - 1) * size >= end]
            MetricsFile(path, progress).append(json.loads(line_of(4)))
            assert path.read_bytes() == b"".join(map(line_of, [*spared, 4]))
            assert (f"holds {len(spared)} of the 3 steps" in capsys.readouterr().err) == (len(spared) < 3)


@pytest.mark.parametrize("damage", [cut, lambda path: path.unlink()], ids=["cut", "missing"])
def test_a_run_goes_on_without_its_metrics_and_its_summary_is_true(job, damage, capsys):
    expected, eval_losses = job.train(*JOB), job.metrics("eval_loss")
    take_two_steps(job)
    damage(job.output / "metrics.jsonl")
    capsys.readouterr()
    assert job.exit_code(*JOB) == 0
    assert_all_close(job.saved(), expected, 0)
    out, err = capsys.readouterr()
    assert "metrics.jsonl has lost lines" in err
    if damage is cut:
        assert job.metrics("step") == [0, 1, 3, 4, 4] and "4 steps. The 3 that metrics.jsonl holds" in out
    else:
        assert job.metrics("step") == [3, 4, 4] and f"Eval loss was {eval_losses[-1]:.4f} at step 4." in out


@pytest.mark.parametrize(("method", "damage"), [("lora", zero_the_middle), ("full", cut), ("lora", os.unlink)])
def test_a_damaged_result_is_not_called_finished_and_can_be_written_again(job, method, damage, capsys):
    setting = f"train.method={method}"
    expected = job.train(setting)
    (path,) = job.output.glob("*/*.safetensors")
    damage(path)
    assert f"{path} " in job.refusal(capsys, setting)
    if damage is zero_the_middle:  # it still loads
        assert main(["eval", str(job.output)]) == 0
        assert f"{path} does not match its checksum" in capsys.readouterr().err
        assert main(["export", str(job.output), "--to", str(job.folder / "merged")]) == 2
        assert main(["export", str(path.parent), "--to", str(job.folder / "merged")]) == 0

    path.parent.rename(job.folder / "damaged")
    assert job.exit_code(setting) == 0
    assert_all_close(job.saved(), expected, 0)
