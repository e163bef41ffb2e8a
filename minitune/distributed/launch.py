"""One process for each device: finding out how many there are, and ending them all when one fails.

`train.devices=N` starts them, in spawn.py. Under torchrun they exist already, and the environment says who is who.
"""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from minitune.config import TrainConfig
from minitune.distributed.group import join, only_main_prints
from minitune.distributed.ranks import Ranks
from minitune.distributed.spawn import start_ranks
from minitune.errors import UserError, logger
from minitune.hardware import device_kind

T = TypeVar("T")
FAILED = "minitune/failed"


def on_every_rank(
    config: TrainConfig, work: Callable[[Ranks], T], on_message: Callable[[Any], object] | None = None
) -> T:
    """Calls `work` once for each device, and returns rank 0's result.

    `on_message` is called in this process, with whatever rank 0 passes to `ranks.to_caller`.
    """
    kind = device_kind(config.device)
    if _is_under_torchrun():
        return _under_torchrun(kind, work, on_message)
    present, size = _count_devices(config, kind)
    if size > present and kind != "cpu":
        raise UserError(f"train.devices is {size}, and PyTorch sees {present} of kind {kind}. Lower train.devices.")
    if size > 1:
        torch.cuda.empty_cache()  # to the ranks, what an earlier run left cached in this process would be in use
        return start_ranks(kind, size, work, on_message)
    if present > 1:
        logger.warning(f"{present} GPUs are visible, and one is used. Set train.devices=all to use them all.")
    return work(Ranks(torch.device(kind), to_caller=on_message))


def join_ranks(config: TrainConfig) -> Ranks:
    """For a program with a loop of its own, which torchrun may have started once for each device."""
    kind = device_kind(config.device)
    if _is_under_torchrun():
        return _join_torchrun(kind)
    _, size = _count_devices(config, kind)
    if size > 1:
        raise UserError(
            f"train.devices is {config.devices}, and a Trainer cannot start your loop in other processes. "
            f"Run the script with `torchrun --nproc-per-node {size}`, or set train.devices=1."
        )
    return Ranks(torch.device(kind))


def _count_devices(config: TrainConfig, kind: str) -> tuple[int, int]:
    """How many there are, and how many train.devices asks for."""
    present = torch.cuda.device_count() if kind == "cuda" else 1
    return present, present if config.devices == "all" else config.devices


def _is_under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


@cache  # a program may have several trainers
def _join_torchrun(kind: str) -> Ranks:
    store, rank, size = _torchrun_store()
    atexit.register(_leave_group)
    if rank > 0:  # rank 0 reports the same
        logger.setLevel(logging.ERROR)
    return join(kind, store, rank, size, int(os.environ.get("LOCAL_RANK", 0)))


def _torchrun_store() -> tuple[dist.Store, int, int]:
    """With this process's rank, and how many there are."""
    store, rank, size = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store), rank, size


def _under_torchrun(kind: str, work: Callable[[Ranks], T], on_message: Callable[[Any], object] | None) -> T:
    """The first rank to fail raises. The others may be stuck in a collective, so a thread in each looks out for it."""
    store, rank, size = _torchrun_store()
    done = threading.Event()

    def leave_if_another_fails() -> None:
        try:
            while not store.check([FAILED]):
                if done.wait(0.5):
                    return
        except dist.DistError:
            with suppress(OSError):  # the terminal may be gone
                os.write(2, f"error: rank {rank} lost touch with the first machine. Its log says why.\n".encode())
        if not done.wait(2):  # time for the message, since torchrun kills every rank once one has left
            os._exit(1)

    threading.Thread(target=leave_if_another_fails, daemon=True).start()
    try:
        ranks = join(kind, store, rank, size, int(os.environ.get("LOCAL_RANK", 0)))
        if ranks.is_main:
            ranks = replace(ranks, to_caller=on_message)
        with only_main_prints(ranks):
            result = work(ranks)
    except Exception:
        if store.add(FAILED, 1) > 1:
            time.sleep(60)  # another rank has spoken, and the thread above ends this one
        raise
    finally:
        done.set()
    atexit.register(_leave_group)
    return result


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
