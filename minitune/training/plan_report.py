"""`minitune plan`: whether a job fits, and where its memory goes, with no weight fetched."""

import json
from dataclasses import asdict

import numpy as np
import torch

from minitune.config import Config
from minitune.data.dataset import load_dataset
from minitune.data.examples import Example
from minitune.errors import UserError, suggest
from minitune.hardware import DTYPE_NAMES, Hardware, detect
from minitune.ranks import Ranks
from minitune.training import layout
from minitune.training.plan import GIB, Plan, Planner, Sample, what_to_lower
from minitune.training.schedule import Schedule
from minitune.training.source import ModelSource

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


def show_plan(config: Config, gpu: str | None, as_json: bool) -> Plan:
    train, hardware = config.train, named_card(gpu) if gpu else detect(config.train.device)
    if gpu and train.devices == "all":
        raise UserError(
            "train.devices is all, and --gpu does not say how many there are. Set train.devices to a number."
        )
    size = (
        train.devices
        if isinstance(train.devices, int)
        else max(1, torch.cuda.device_count() * (hardware.kind == "cuda"))
    )
    hardware = hardware.shared_by(size)
    layout.check_device(config, hardware)
    dtype, source = layout.choose_dtype(config.model.dtype, hardware, train.kernels), ModelSource(config)
    model = source.build(dtype, layout.wanted_paths(config, hardware, dtype, source.spec))
    if config.data.train:
        data = load_dataset(config.data, source.tokenizer, len(model.head), train.seed)
        sample = Sample.of(Schedule(train, data.train), data)
    else:  # no two begin alike, so nothing is shared
        length = config.data.max_length
        examples = [Example(np.full(length, i, dtype=np.int32), np.arange(length) > 0) for i in range(train.batch_size)]
        sample = Sample([examples], examples[0])
    plan = Planner(config, model, sample, hardware, Ranks(torch.device("cpu"), size=size)).plan()

    parts = dict((+plan.trace.at_peak).most_common())
    advice = what_to_lower(config, source.nf4, parts) if plan.problem else None
    if as_json:
        figures = {"peak_bytes": plan.peak_bytes, "host_bytes": plan.trace.host_bytes, "memory": plan.budget}
        choices = asdict(plan.layout) | {"shard": "all" if plan.layout.shard else "none"}
        choices["recompute"] = {0: "none", len(model.blocks): "all"}.get(plan.layout.recomputed, "some")
        about = {
            "device": hardware.name,
            "devices": size,
            "dtype": DTYPE_NAMES[dtype],
            "at_peak": parts,
            "advice": advice,
        }
        print(
            json.dumps(
                {"fits": not plan.problem} | figures | {"flops_per_token": plan.flops_per_token} | choices | about
            )
        )
        return plan
    print(f"{source.method} of {config.model.name} on {size} x {hardware.name}, in {DTYPE_NAMES[dtype]}")
    if not config.data.train:
        print(f"With no data, each example is taken to be {config.data.max_length:,} tokens, all supervised.")
    print(f"{'Fits' if not plan.problem else 'The leanest layout'}: {plan.layout.describe(len(model.blocks))}\n")
    for name, size in (*parts.items(), ("peak on each device", plan.peak_bytes), ("train.memory", plan.budget)):
        print(f"  {name:<22}{size / GIB:8.2f} GiB")
    print(f"  {'offloaded to RAM':<22}{plan.trace.host_bytes / GIB:8.2f} GiB")
    print(f"  {'work':<22}{plan.flops_per_token / 1e9:8.2f} GFLOP a token\n")
    print(f"It does not fit: {plan.problem}. {advice}" if plan.problem else "These are traced, not measured.")
    return plan
