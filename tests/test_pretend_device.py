"""Whole runs on a second device give the CPU's results, so no tensor is left on the wrong one."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT, assert_all_close
from tests.support.pretend_runs import CASES, KERNELS

QUICK = ["dense-lora", "dense-qlora-offloaded", "dense-full", "few-experts-qlora"]


def on_both_devices(folder, cases):
    """In a process of its own, which the device cannot be taken out of again."""
    command = [sys.executable, "-m", "tests.support.pretend_runs", str(folder), *cases]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return {path.stem: torch.load(path) for path in folder.glob("*.pt")}


def assert_alike(found):
    assert "error" not in found, found["error"]
    on_cpu, on_device = found["cpu"], found["pretend"]
    assert on_device["devices"] == {"pretend"}
    assert on_device["steps"] == (1, 3)  # it stopped after one, and resumed for the other two
    assert on_device["backends"] == on_cpu["backends"]  # a refusal in the self-test would switch a path off
    assert on_device["answers"] == on_cpu["answers"]
    torch.testing.assert_close(on_device["losses"], on_cpu["losses"], rtol=1e-5, atol=0)
    assert_all_close(on_device["weights"], on_cpu["weights"], 3e-5)


def test_training_resuming_saving_evaluating_and_generating(tmp_path):
    found = on_both_devices(tmp_path, QUICK)
    assert [slip for slip, refusal in found["refusals"].items() if refusal is None] == []
    for case in QUICK:
        assert_alike(found[case])
    assert found["few-experts-qlora"]["pretend"]["backends"] == {"flash_attention"}


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case not in QUICK])
def test_the_other_ways_to_train(case, tmp_path):
    if KERNELS in CASES[case][1]:
        pytest.importorskip("triton")
    assert_alike(on_both_devices(tmp_path, [case])[case])
