"""`minitune plan`: whether a job fits, where its memory goes and how long it may take, with no weight fetched."""

import json
from dataclasses import replace

import torch

from minitune.agents.agent import find_agent
from minitune.checks.choose import check_device
from minitune.config import Config
from minitune.data.dataset import load_for
from minitune.data.questions import find_questions
from minitune.data.tokenizer.files import find_vocabulary
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, counted
from minitune.frozen.models import FrozenModels
from minitune.hardware import DTYPE_NAMES, GIB, detect
from minitune.io.process import paused_gc
from minitune.planner.advice import what_to_lower
from minitune.planner.estimate import LONG
from minitune.planner.gpus import named_gpu
from minitune.planner.plan import Plan, Planner
from minitune.planner.sampling import KV_CACHE
from minitune.planner.workload import DataSample
from minitune.scorers.labels import Labels, find_labels
from minitune.scorers.user_code import UserCode
from minitune.store.earlier import open_source, with_base
from minitune.training.objectives import choose_objective
from minitune.training.schedule import Schedule
from minitune.weights.image_features import ImageFeatures
from minitune.weights.source import ModelSource


@paused_gc()
def show_plan(config: Config, gpu: str | None, as_json: bool) -> None:
    config = with_base(config)
    if config.train.debug:  # such a run is not traced, but what it would need is the reference code's memory
        config = replace(config, train=replace(config.train, debug=False, kernels="plain"))
    hardware = named_gpu(gpu) if gpu else detect(config.train.device)
    devices = config.train.devices
    if devices == "all":
        if gpu:
            raise UserError("train.devices is all, and --gpu does not say how many there are. Set it to a number.")
        devices = torch.cuda.device_count() if hardware.kind == "cuda" else 1
    hardware = hardware.shared_by(devices)
    check_device(config, hardware)

    source = open_source(config)
    model = source.set_up(hardware, None)
    ranks = Ranks(torch.device("cpu"), world_size=devices)
    sample = _sample(source)
    frozen = FrozenModels.of(source, source.encoder() if find_vocabulary(source.tokenizer_files) else None)
    frozen.set_up(hardware, None)
    planner = Planner(config, model, sample, hardware, ranks, choose_objective(config, None), frozen=frozen)
    plan = planner.plan()
    if not plan.is_traced:
        raise UserError("this model cannot be traced, so there is no plan. Train it for a step, and see what it takes.")

    seconds = planner.estimator.seconds_a_step(plan.layout)
    if plan.sampling:
        seconds += plan.sampling.seconds(planner.estimator.rates)
    assumption = planner.estimator.rates.assumption
    if plan.frozen_bytes:
        assumption += ", and leaves out the passes of a teacher or a reward model"
    dtype = DTYPE_NAMES[model.dtype]
    advice = what_to_lower(config, source.nf4, plan, sample) if plan.problem else plan.advice or None
    if as_json:
        about: dict[str, object] = {"device": hardware.name, "devices": devices, "dtype": dtype, "advice": advice}
        blocks = planner.estimator.probe(LONG, False).work_of_blocks()
        about["launches_per_block"] = round(max((work.launches for work in blocks), default=0))
        time = {
            "steps": sample.total_steps,
            "estimated_step_seconds": seconds,
            "estimated_seconds": sample.total_steps and sample.total_steps * seconds,
            "estimate_assumes": assumption,
        }
        print(json.dumps(_figures(plan, source.spec.layers) | about | time))
        return
    print(f"{source.method} of {config.model.name} on {devices} x {hardware.name}, in {dtype}")
    if not config.data.train:
        print(f"With no data, this is the worst case for examples of up to {config.data.planned_length:,} tokens.")
    print(f"{'The leanest layout' if plan.problem else 'Fits'}: {plan.layout.describe(source.spec.layers)}\n")
    print(_table(plan), end="\n\n")
    if plan.frozen.teachers_phase:
        on_disk = f" Its states take {plan.frozen.on_disk / GIB:,.2f} GiB of disk." if plan.frozen.on_disk else ""
        print(f"Before that, the teacher runs alone, in {plan.frozen.teachers_phase / GIB:,.2f} GiB.{on_disk}")
    if sample.images and isinstance(model.images, ImageFeatures) and not model.spec.has_tower:
        size = model.images.n_bytes(sample.images, model.dtype) / GIB
        seen = counted(len(sample.images), "image")
        print(f"Before that, the vision tower sees {seen}. Their features take {size:,.2f} GiB of disk.")
    if plan.problem:
        print(f"It does not fit: {plan.problem}. {advice}")
        return
    if plan.host_bytes and devices > 1:
        print(f"The {devices} devices together offload {devices * plan.host_bytes / GIB:,.1f} GiB to RAM.")
    if plan.advice:
        print(plan.advice)
    if plan.sampling:
        cache = plan.sampling.parts[KV_CACHE] / GIB
        answers = counted(plan.sampling.slots, "answer")
        print(f"Sampling comes first: {answers} at a time, in a KV cache of {cache:,.2f} GiB.")
    print(f"These are traced, not measured. The pass is the heaviest, of {plan.tokens:,} tokens.")
    print(f"Estimated time: {_time_of_run(seconds, sample.total_steps)}. This estimate assumes {assumption}.")


def _table(plan: Plan) -> str:
    totals = {
        "peak on each device": plan.peak_bytes,
        "train.memory": plan.budget,
        "RAM for each device": plan.host_bytes,
    }
    rows = [(name, f"{size / GIB:,.2f}", "GiB") for name, size in (_parts(plan) | totals).items()]
    rows += [
        ("work", f"{plan.flops_per_token / 1e9:,.2f}", "GFLOP a token"),
        ("", f"{plan.work.flops / 1e9:,.0f}", "GFLOP a pass"),
        ("read and written", f"{plan.work.bytes / GIB:,.2f}", "GiB a pass"),
        ("launches", f"{plan.work.launches:,.0f}", "a pass"),
        ("", f"{plan.launches_a_block:,}", "a block"),
    ]
    width = max(8, *(len(number) for _, number, _ in rows))
    return "\n".join(f"  {name:<22}{number:>{width}} {unit}" for name, number, unit in rows)


def _time_of_run(seconds: float, steps: int | None) -> str:
    if steps is None:
        return f"{_duration(seconds)} a step (set data.train or train.steps for the whole run)"
    return f"{_duration(steps * seconds)} for {counted(steps, 'step')}, at {_duration(seconds)} a step"


def _duration(seconds: float) -> str:
    """To two digits, which is more than an estimate knows."""
    units = {"days": 86400, "h": 3600, "min": 60}
    unit = next((name for name, length in units.items() if seconds >= 2 * length), "s")
    rounded = float(f"{seconds / units.get(unit, 1):.2g}")
    return f"{rounded:,g} {unit}"


def _sample(source: ModelSource) -> DataSample:
    config = source.config
    if not config.data.train:
        return DataSample.assumed(config)
    encoder = source.encoder()
    find_agent(config.sampled, UserCode(), encoder, stops=[])  # whose prompts list its tools
    data = load_for(config, encoder)
    sample = DataSample.of(Schedule(config.train, data.train), data)
    if config.eval.labels and data.eval and config.objective == "sft":
        labels = Labels(find_labels(config.eval.labels, data.train, encoder), encoder)
        return sample.with_held_out(labels.longest_tree(find_questions(data.eval, encoder)))
    return sample


def _parts(plan: Plan) -> dict[str, int]:
    """Of the peak, the largest first."""
    return {name: size for name, size in plan.at_peak.most_common() if size > 0}


def _figures(plan: Plan, layers: int) -> dict[str, object]:
    return {
        "fits": not plan.problem,
        "peak_bytes": max(plan.peak_bytes, plan.frozen.teachers_phase),
        "host_bytes": plan.host_bytes,
        "memory": plan.budget,
        "flops_per_token": plan.flops_per_token,
        "pass_tokens": plan.tokens,
        "pass_flops": round(plan.work.flops),
        "pass_bytes": round(plan.work.bytes),
        "pass_launches": round(plan.work.launches),
        "block_launches": plan.launches_a_block,
        "micro_tokens": plan.layout.micro_tokens,
        "recompute": {0: "none", layers: "all"}.get(plan.layout.recomputed, "some"),
        "recomputed": plan.layout.recomputed,
        "shard": "all" if plan.layout.shard else "none",
        "offload": plan.layout.offload,
        "at_peak": _parts(plan),
        "kv_cache_bytes": plan.sampling.parts[KV_CACHE] if plan.sampling else 0,
        "teacher_peak_bytes": plan.frozen.teachers_phase,
        "teacher_disk_bytes": plan.frozen.on_disk,
    }
