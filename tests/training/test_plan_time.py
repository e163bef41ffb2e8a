"""The work that a plan counts, the time that it estimates, and the layout that it chooses by them."""

import json
from dataclasses import astuple, replace

import pytest
import torch

from minitune.cli import main
from minitune.ops.backend import GROUPED
from minitune.ops.grouped_matmul import grouped_matmul, grouped_outer
from minitune.planner.fakes import TracedBackend
from minitune.planner.gpus import named_gpu, rates_of
from minitune.planner.memory_tracker import MemoryTracker
from minitune.planner.trace import Tracer
from tests.layers.test_launches import work_of_a_block
from tests.support import H100, RTX4090
from tests.support.plans import planner_for
from tests.support.tiny import LLAMA, LLAMA_8B

pytestmark = pytest.mark.unhurried
QLORA = "model.quantize=nf4"


def test_the_launches_of_a_block_are_those_of_the_real_kernels(tmp_path, monkeypatch):
    settings = QLORA, "data.max_length=129", "train.micro_tokens=256", "train.recompute=none", "train.offload=none"
    found = planner_for(tmp_path, LLAMA_8B, H100, *settings).plan()
    launches = work_of_a_block(LLAMA_8B, tmp_path, monkeypatch)
    assert found.launches_a_block == launches.total()


def test_every_form_of_matmul_is_counted():
    x, w, y = (torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in ((16, 32), (32, 64), (16, 64)))
    stack, ends = x.new_empty(4, 32, 64), x.new_empty(4, dtype=torch.int32)
    forms = [lambda: x @ w, lambda: torch.mm(x, w, out=y), lambda: y.addmm_(x, w)]
    forms += [
        lambda: TracedBackend(tracker=tracker).pick(GROUPED, grouped_matmul)(x, y, stack, ends, False, 1, False),
        lambda: TracedBackend(tracker=tracker).pick(GROUPED, grouped_outer)(x, y, stack, ends, 1),
    ]
    works = []
    for form in forms:
        with MemoryTracker("meta") as tracker:
            form()
        works.append(tracker.work)
    assert {(work.flops, work.launches) for work in works} == {(2 * 16 * 32 * 64, 1)}
    once = x.nbytes + w.nbytes + y.nbytes
    assert [work.bytes for work in works[:3]] == [once, once, once + y.nbytes]


def test_on_24_gb_a_smaller_micro_batch_beats_recomputing_and_few_passes_are_traced(tmp_path, monkeypatch):
    passes, one_pass = [], Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda *arguments: passes.append(1) or one_pass(*arguments))
    planner = planner_for(tmp_path, LLAMA_8B, RTX4090, QLORA)
    plan = planner.plan()
    assert astuple(plan.layout) == (2048, 0, False, "none") and len(passes) <= 5

    # The line through two short passes is what the trace of a long one finds.
    batch = planner.workloads.heaviest(2048)[0].batch
    estimated = planner.estimator.work_of_pass(batch, plan.layout)
    for name in ("flops", "bytes", "launches"):
        assert getattr(estimated, name) == pytest.approx(getattr(plan.work, name), rel=0.02)
    least = planner.config.batch_size * 2048 * 4 * 7.5e9 / 165e12  # the matmuls alone, at the card's peak rate
    assert least / 0.7 < planner.estimator.seconds_a_step(plan.layout) < 2.5 * least


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["6GiB", "9GiB", "14GiB"])
def test_no_layout_that_fits_is_estimated_to_be_much_faster(memory, tmp_path):
    settings = QLORA, "data.max_length=513", "train.batch_size=8", f"train.memory={memory}"
    planner = planner_for(tmp_path, LLAMA_8B, H100, *settings)
    chosen = planner.plan()
    every = [planner._judge(layout) for layout in set(planner._candidates(at_every_size=True)) if not layout.shard]
    seconds = planner.estimator.seconds_a_step
    assert not chosen.problem
    assert seconds(chosen.layout) <= 1.02 * min(seconds(plan.layout) for plan in every if not plan.problem)


@pytest.mark.slow
def test_what_is_set_stays(tmp_path):
    def layout(*settings):
        return planner_for(tmp_path, LLAMA_8B, RTX4090, QLORA, *settings).plan().layout

    fixed = layout("train.micro_tokens=8192")
    assert fixed.micro_tokens == 8192 and 0 < fixed.recomputed < 32
    assert layout("train.recompute=all").recomputed == 32
    assert layout("train.offload=activations").offload == "activations"


def test_a_gpu_with_nothing_free_has_a_budget_of_zero(tmp_path):
    settings = "data.max_length=17", "train.shard=none"
    plan = planner_for(tmp_path, LLAMA, replace(H100, memory=2**20), *settings).plan()
    assert plan.budget == 0 and "train.memory is 0.00 GiB" in plan.problem


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA A100-SXM4-40GB", "a100-40"),
        ("NVIDIA L40S", "l40s"),
        ("Tesla T4", "t4"),
    ],
)
def test_a_gpu_is_known_by_its_drivers_name(name, key):
    assert rates_of(replace(H100, name=name), torch.float16) == rates_of(named_gpu(key), torch.float16)


def test_an_unknown_gpu_gets_a_stated_assumption():
    assumption = rates_of(replace(H100, name="NVIDIA Z9"), torch.float16).assumption
    assert "A6000's published rates" in assumption and "NVIDIA Z9 are not known" in assumption


def test_the_whole_run_is_estimated_and_called_an_estimate(job, capsys):
    arguments = ["plan", "--config", str(job.config), "train.steps=1000", "--gpu", "a100"]
    assert main(arguments) == 0
    said = capsys.readouterr().out
    assert "Estimated time: " in said and "for 1,000 steps" in said and "A100's published rates" in said
    assert main([*arguments, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["estimated_seconds"] == pytest.approx(1000 * found["estimated_step_seconds"])
    assert f" {found['pass_launches']:,} a pass" in said and f" {found['block_launches']} a block" in said
