"""benchmarks/gpu_report.py, whole and in miniature, and the parts of it that only a GPU or a fault would reach."""

import os
import re
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import pytest

from tests.support import ROOT

sys.path.append(str(ROOT / "benchmarks"))
import compare
import gpu_report
from harness import processes
from harness.processes import Finished
from harness.settings import SETTINGS
from harness.shapes import GIB, LLAMA_8B
from harness.step_profile import Span, summarise
from harness.trials import PLAIN_LOOP, Trial
from report import peer_search, speed, stages
from report.gpu_tests import run_tests
from report.redact import redact
from report.stages import Outcome, Report, Stage

SECRET = "open-sesame-1234"
# Python imports this as each process starts.
SITECUSTOMIZE = """
import atexit, os, sys
if "selftest" in sys.orig_argv:
    print("a planted fault, with", os.environ["MY_TOKEN"], "in", os.path.expanduser("~/notes"), flush=True)
    os._exit(3)
if "--miniature" in sys.orig_argv:
    atexit.register(lambda: print("the parent imported torch:", "torch" in sys.modules))
"""


def overview(text):
    """Each stage's result."""
    return dict(re.findall(r"^\| ([^|]+) \| ([^|]+) \| \d+ \|", text.partition("\n## ")[0], re.MULTILINE))


def card(gib):
    return {"device": "cuda", "dtype": "bf16", "free": int(gib * GIB), "ram": 64 * GIB, "matmul_limit": 100e12}


def trial(seconds=1.0, steps=14, loss=2.0, problem=None, output="", **measured):
    times = [seconds * (step + 1) for step in range(steps)]
    return Trial(Finished(problem, output), 0, {"times": times, "losses": [loss] * steps, "peak": GIB} | measured)


def out_of_memory():
    return trial(steps=0, problem="exited with 1", output="torch.OutOfMemoryError: CUDA out of memory.")


def install(monkeypatch, *present):
    for module in (peer_search, speed, sys.modules["harness.trials"]):
        monkeypatch.setattr(module, "is_installed", lambda *packages: set(packages) <= set(present))


@pytest.fixture
def training(tmp_path):
    """As it stands after minitune has run on a large GPU, at 5,000 tokens/s."""
    training = speed.Training(tmp_path, {}, list(speed.PEERS), LLAMA_8B)
    training.machine = card(79)
    training.job = {"dtype": "bf16", "longest": 1100}
    training.steps = {"tokens": [5000] * 14, "flops": [5000 * 10**10] * 14}
    training.ours = trial(planned=GIB)
    return training


@pytest.mark.slow
def test_the_miniature_goes_on_after_a_stage_fails(tmp_path):
    pytest.importorskip("peft")
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    env = os.environ | {"PYTHONPATH": str(tmp_path), "MY_TOKEN": SECRET, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "benchmarks" / "gpu_report.py", "--miniature"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    text = (tmp_path / "gpu-report.md").read_text()

    expected = dict.fromkeys(["Versions", "GPU", "Model", "minitune", "Profile", *SETTINGS, "Peers"], "passed")
    assert overview(text) == expected | {"Self-test": "FAILED", "Plan": "skipped", "GPU tests": "skipped"}, text
    assert done.returncode == 1 and "the parent imported torch: False" in done.stdout
    assert "a planted fault, with <secret> in ~/notes" in text and str(ROOT) not in text

    # The peer did the same job: it starts from the same loss, and learns as much.
    *_, ours, theirs = re.findall(r"\| (\d\.\d{4}), (\d\.\d{4}) \|", text)
    assert list(map(float, ours)) == pytest.approx(list(map(float, theirs)), abs=0.002)
    assert float(ours[1]) < float(ours[0]) - 0.05


def test_the_stages_add_up_to_under_nine_minutes(tmp_path):
    checks = gpu_report.Checks(Namespace(miniature=False, peer=None, layers=None), tmp_path)
    assert sum(stage.seconds for stage in checks.stages()) <= 9 * 60 - 10


@pytest.mark.parametrize("name", gpu_report.ALONE)
def test_a_stage_alone_has_what_it_needs_and_all_the_time(name, tmp_path):
    every = gpu_report.Checks(Namespace(miniature=False, peer=None, layers=None), tmp_path).stages()
    *before, last = alone = gpu_report.only(name, every)
    assert last.name == name and sum(stage.seconds for stage in alone) == sum(stage.seconds for stage in every)
    assert ("Model" in [stage.name for stage in before]) == (name in ("minitune", "Plan", "Profile", "Peers"))


def test_a_hang_and_an_exception_stop_nothing_and_the_report_is_written_as_it_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "STOP_SIGNALS", ())
    path = tmp_path / "report.md"
    hang = [sys.executable, "-c", "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"]
    seen = []

    def last(deadline):
        seen.append(overview(path.read_text()))
        return Outcome(stages.PASSED)

    first = Stage("hangs", 1, lambda deadline: stages.failure(processes.run(hang, deadline)))
    code = stages.run_stages([first, Stage("raises", 1, lambda _: 1 / 0), Stage("last", 1, last)], Report(path, "", {}))
    assert seen == [{"hangs": "TIMED OUT", "raises": "FAILED", "last": "UNFINISHED"}]
    assert code == 1 and overview(path.read_text())["last"] == "passed" and "ZeroDivisionError" in path.read_text()


def test_no_grandchild_outlives_its_command():
    pid = processes.run(["sh", "-c", "sleep 600 & echo $!"], time.monotonic() + 60).output.strip()
    for _ in range(100):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
        if not state or state.startswith("Z"):
            return
        time.sleep(0.1)
    pytest.fail(f"process {pid} is still running")


def test_shares_run_each_test_once_and_one_that_crashes_costs_only_its_own(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "torch.py").write_text("class cuda:\n    empty_cache = dict")  # the real one is slow to import
    (tmp_path / "test_sample.py").write_text(
        "import os, pytest\n"
        "pytestmark = getattr(pytest.mark, 'gpu')\n"
        "def note(name): print(name, file=open('ran.txt', 'a'), flush=True)\n"
        "@pytest.mark.parametrize('n', range(4))\n"
        "def test_cases(n): note(n); assert n != 2, 'a planted fault'\n"
        "def test_skips(): pytest.skip()\n"
        "def test_crashes(): os._exit(7)\n"
        "def test_past_2_to_the_31(): note('huge')\n"
    )
    outcome = run_tests(tmp_path, ["."], 2, tmp_path / "out", {"PYTHONPATH": str(tmp_path)}, time.monotonic() + 240)
    first, *others = (tmp_path / "ran.txt").read_text().split()
    assert (first, sorted(others)) == ("huge", ["0", "1", "2", "3"])
    assert (outcome.status, outcome.summary) == ("FAILED", "4 passed, 1 failed, 1 skipped, 1 not finished.")
    for part in ("test_cases[2]", "a planted fault", "test_crashes`: 1", "exited with 7"):
        assert part in outcome.details


def test_secrets_and_paths_are_hidden(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "falsely")
    text = f"{SECRET} hf_{'a' * 30} https://me:pw@example.com /home/ada/x /srv/ada/minitune/y.py falsely"
    expected = "<secret> <secret> https://<secret>@example.com ~/x <checkout>/y.py falsely"
    assert redact(text, {Path("/srv/ada/minitune"): "<checkout>"}) == expected


def test_overlapping_kernels_count_once_as_busy():
    found = summarise([Span("copy", 1, 4), Span("matmul", 0, 2), Span("matmul", 2, 3), Span("norm", 6, 6.5)])
    assert (found["busy"], found["launches"]) == (4.5, 4)
    assert sorted(found["top"]) == [("copy", 1, 3), ("matmul", 2, 3), ("norm", 1, 0.5)]


@pytest.mark.parametrize(("peak", "status"), [(1.04, "passed"), (1.06, "FAILED"), (0.94, "FAILED")])
def test_the_plan_is_held_to_the_gpus_peak(training, peak, status):
    training.ours = trial(planned=GIB, peak=int(peak * GIB))
    assert training.plan(0).status == status


@pytest.mark.parametrize(
    ("gib", "bitsandbytes", "first"),
    [(79, False, (4, False, False)), (23, False, (2, True, False)), (15, True, (2, True, True)), (15, False, None)],
)
def test_the_plain_loops_first_way_suits_the_gpu(monkeypatch, gib, bitsandbytes, first):
    install(monkeypatch, *["bitsandbytes"] * bitsandbytes)
    ways = peer_search.ways_to_try(PLAIN_LOOP, LLAMA_8B, 1100, card(gib))
    assert next(((way["micro_batch"], way["recompute"], way["nf4"]) for way in ways), None) == first


def test_the_fastest_peer_is_found_past_a_broken_one_and_ways_that_do_not_fit(training, monkeypatch):
    install(monkeypatch, "unsloth", "trl", "datasets", "transformers", "peft", "bitsandbytes")
    tried = []

    def run_trial(job, deadline, env):
        name = "unsloth" if job.get("unsloth") else "loop" if job.get("plain_loop") else "trl"
        tried.append((name, job["micro_batch"]))
        if name == "unsloth":
            return trial(steps=0, problem="exited with 1", output="ImportError: a planted fault")
        if job["micro_batch"] == 8:
            return out_of_memory()
        return trial(seconds=4 if name == "trl" else job["micro_batch"] / 2 + 1)

    monkeypatch.setattr(speed, "run_trial", run_trial)
    outcome = training.peers(time.monotonic() + 1000)
    assert tried == [("unsloth", 4), ("trl", 4), ("loop", 4), ("loop", 2), ("loop", 8), ("trl", 2), ("trl", 8)]
    assert outcome.status == "passed" and "a planted fault" in outcome.details
    assert f"{PLAIN_LOOP} (LoRA, not quantised, bf16, 2 a pass), at 2,500 tokens/s" in outcome.summary
    assert "minitune runs at 2.00x" in outcome.summary


@pytest.mark.parametrize("theirs", [trial(loss=2.1), trial(loss=float("nan")), trial(steps=5), out_of_memory()])
def test_a_peer_that_disagrees_or_gives_no_speed_fails_the_stage(training, monkeypatch, theirs):
    install(monkeypatch, "transformers", "peft")
    monkeypatch.setattr(speed, "run_trial", lambda *_: theirs)
    assert training.peers(time.monotonic() + 1000).status == "FAILED"


def test_it_says_when_no_peer_is_installed(training, monkeypatch):
    install(monkeypatch)
    outcome = training.peers(time.monotonic() + 1000)
    assert (outcome.status, outcome.summary) == ("skipped", "No peer is installed, so minitune ran alone.")


def test_compare_climbs_to_a_peers_fastest_pass(monkeypatch):
    seconds = {1: 3, 2: 2, 4: 2.5}  # 8 must not be tried
    monkeypatch.setattr(compare, "run_trial", lambda job: trial(seconds[job["micro_batch"]], steps=4))
    result = compare.fastest({}, [compare.series({}, recompute=False)], tokens=1000)
    assert (result.way["micro_batch"], result.speed) == (2, 250)
