"""`minitune plan`: whether a job fits, and where its memory goes, with no weight fetched."""

import json
from dataclasses import replace

import torch

from minitune.checks.choose import check_device
from minitune.config import Config
from minitune.data.dataset import load_dataset
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, suggest
from minitune.hardware import DTYPE_NAMES, Hardware, detect
from minitune.objectives import choose_objective
from minitune.planner.advice import what_to_lower
from minitune.planner.plan import GIB, Plan, Planner
from minitune.planner.workload import DataSample
from minitune.training.schedule import Schedule
from minitune.weights.adapter import Adapter
from minitune.weights.source import ModelSource

# The GiB that the driver reports, which is less than the name says, and the compute capability.
CARDS = {
    "t4": (14.7, (7, 5)),
    "v100": (15.7, (7, 0)),
    "3060": (11.7, (8, 6)),
    "3090": (23.6, (8, 6)),
    "a10": (22.0, (8, 6)),
    "l4": (22.0, (8, 9)),
    "4090": (23.6, (8, 9)),
    "5090": (31.3, (12, 0)),
    "l40s": (44.4, (8, 9)),
    "a6000": (47.4, (8, 6)),
    "a100-40": (39.4, (8, 0)),
    "a100": (79.1, (8, 0)),
    "h100": (79.1, (9, 0)),
    "h200": (139.7, (9, 0)),
}


def named_card(name: str) -> Hardware:
    key = name.lower().replace(" ", "").removeprefix("rtx")
    if key not in CARDS:
        raise UserError(f"--gpu: {name} is not known. {suggest(key, CARDS)} For another size, also set train.memory.")
    memory, capability = CARDS[key]
    return Hardware("cuda", key.upper(), int(memory * GIB), capability >= (8, 0), capability)


def show_plan(config: Config, gpu: str | None, as_json: bool, adapter: Adapter | None = None) -> None:
    if config.train.debug:  # such a run is not traced, but what it would need is the plain code's memory
        config = replace(config, train=replace(config.train, debug=False, kernels="plain"))
    hardware = named_card(gpu) if gpu else detect(config.train.device)
    devices = config.train.devices
    if devices == "all":
        if gpu:
            raise UserError("train.devices is all, and --gpu does not say how many there are. Set it to a number.")
        devices = torch.cuda.device_count() if hardware.kind == "cuda" else 1
    hardware = hardware.shared_by(devices)
    check_device(config, hardware)

    source = ModelSource(config, adapter=adapter)
    model = source.set_up(hardware, None)
    ranks = Ranks(torch.device("cpu"), world_size=devices)
    plan = Planner(config, model, _sample(source), hardware, ranks, choose_objective(config, None)).plan()
    if not plan.is_traced:
        raise UserError("this model cannot be traced, so there is no plan. Train it for a step, and see what it takes.")

    dtype = DTYPE_NAMES[model.dtype]
    advice = what_to_lower(config, source.nf4, plan.trace.at_peak) if plan.problem else None
    if as_json:
        about = {"device": hardware.name, "devices": devices, "dtype": dtype, "advice": advice}
        print(json.dumps(_figures(plan, source.spec.layers) | about))
        return
    print(f"{source.method} of {config.model.name} on {devices} x {hardware.name}, in {dtype}")
    if not config.data.train:
        print(f"With no data, this is the worst case for examples of up to {config.data.max_length:,} tokens.")
    print(f"{'The leanest layout' if plan.problem else 'Fits'}: {plan.layout.describe(source.spec.layers)}\n")
    totals = {
        "peak on each device": plan.peak_bytes,
        "train.memory": plan.budget,
        "offloaded to RAM": plan.trace.host_bytes,
    }
    rows = [(name, f"{size / GIB:,.2f}", "GiB") for name, size in (_parts(plan) | totals).items()]
    rows.append(("work", f"{plan.flops_per_token / 1e9:,.2f}", "GFLOP a token"))
    width = max(8, *(len(number) for _, number, _ in rows))
    for name, number, unit in rows:
        print(f"  {name:<22}{number:>{width}} {unit}")
    print()
    print(f"It does not fit: {plan.problem}. {advice}" if plan.problem else "These are traced, not measured.")


def _sample(source: ModelSource) -> DataSample:
    config = source.config
    if config.data.train:
        data = load_dataset(config.data, source.tokenizer, source.vocab, config.train.seed)
        return DataSample.of(Schedule(config.train, data.train), data)
    return DataSample.assumed(config)


def _parts(plan: Plan) -> dict[str, int]:
    """Of the peak, the largest first."""
    return {name: size for name, size in plan.trace.at_peak.most_common() if size > 0}


def _figures(plan: Plan, layers: int) -> dict[str, object]:
    return {
        "fits": not plan.problem,
        "peak_bytes": plan.peak_bytes,
        "host_bytes": plan.trace.host_bytes,
        "memory": plan.budget,
        "flops_per_token": plan.flops_per_token,
        "micro_tokens": plan.layout.micro_tokens,
        "recompute": {0: "none", layers: "all"}.get(plan.layout.recomputed, "some"),
        "recomputed": plan.layout.recomputed,
        "shard": "all" if plan.layout.shard else "none",
        "offload": plan.layout.offload,
        "at_peak": _parts(plan),
    }
