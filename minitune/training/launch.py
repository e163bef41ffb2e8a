"""One process for each device: starting them, joining them, and ending them all when one fails.

`train.devices=N` starts them here. Under torchrun they exist already, and the environment says who is who.
"""

import atexit
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from tqdm import tqdm

from minitune.config import TrainConfig
from minitune.errors import Interrupted, RunError, UserError, notice
from minitune.hardware import device_kind
from minitune.ranks import Ranks
from minitune.training.signals import catching_signals

T = TypeVar("T")
START_METHOD = "spawn"  # CUDA does not survive a fork
FAILED = "minitune/failed"


def on_every_rank(config: TrainConfig, work: Callable[[Ranks], T]) -> T:
    """Calls `work` once for each device, and returns the first rank's result."""
    kind = device_kind(config.device)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _under_torchrun(kind, work)
    present = torch.cuda.device_count() if kind == "cuda" else 1
    size = present if config.devices == "all" else config.devices
    if size > present and kind != "cpu":
        raise UserError(f"train.devices is {size}, and PyTorch sees {present} of kind {kind}. Lower train.devices.")
    if size > 1:
        return _start_ranks(kind, size, work)
    if present > 1:
        notice(f"{present} GPUs are visible, and one is used. Set train.devices=all to use them all.")
    return work(Ranks(torch.device(kind)))


@contextmanager
def mesh_of(ranks: Ranks, shard: bool) -> Iterator[DeviceMesh | None]:
    """What FSDP shards over. It needs a process group even for one rank."""
    alone = shard and not dist.is_initialized()
    if alone:
        _join(
            ranks.device.type, dist.HashStore(), 0, 1, torch.cuda.current_device() if ranks.device.type == "cuda" else 0
        )
    try:
        yield init_device_mesh(ranks.device.type, (ranks.size,)) if shard else None
    finally:
        if alone:
            dist.destroy_process_group()


def _join(kind: str, store: dist.Store, rank: int, size: int, on_node: int) -> Ranks:
    device = torch.device(kind, on_node) if kind == "cuda" else torch.device(kind)
    if kind == "mps" or (kind == "cuda" and on_node >= torch.cuda.device_count()):
        raise UserError(f"rank {rank} has no {kind} device of its own. Start no more ranks than there are GPUs.")
    if kind == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if kind == "cuda" else "gloo", store=store, rank=rank, world_size=size)
    return Ranks(device, rank, size, on_node, dist.new_group(backend="gloo", timeout=timedelta(days=7)))


@contextmanager
def _only_first_prints(ranks: Ranks) -> Iterator[None]:
    with open(os.devnull, "w") as nowhere:
        out, err = (sys.stdout, sys.stderr) if ranks.is_first else (nowhere, nowhere)
        with redirect_stdout(out), redirect_stderr(err):
            yield


def _under_torchrun(kind: str, work: Callable[[Ranks], T]) -> T:
    """The first rank to fail raises. The others may be stuck in a collective, so a thread in each looks out for it."""
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    done = threading.Event()

    def leave_if_another_fails() -> None:
        try:
            while not store.check([FAILED]):
                if done.wait(0.5):
                    return
        except dist.DistError:
            os.write(2, f"error: rank {rank} lost touch with the first machine. Its log says why.\n".encode())
        if not done.wait(2):  # time for the message, since torchrun kills every rank once one has left
            os._exit(1)

    threading.Thread(target=leave_if_another_fails, daemon=True).start()
    try:
        ranks = _join(kind, store, rank, size, int(os.environ.get("LOCAL_RANK", 0)))
        with _only_first_prints(ranks):
            result = work(ranks)
    except Exception:
        if store.add(FAILED, 1) > 1:
            time.sleep(60)  # another rank has spoken, and the thread above ends this one
        raise
    finally:
        done.set()
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return result


def _start_ranks(kind: str, size: int, work: Callable[[Ranks], T]) -> T:
    """This process only watches: it passes on a request to stop, and ends every rank if one fails."""
    context: Any = multiprocessing.get_context(START_METHOD)
    threads = max(1, torch.get_num_threads() // size)
    children: dict[Any, Any] = {}  # by the pipe that each answers on

    def ask_to_stop() -> None:
        for child in children.values():
            child.terminate()

    with tempfile.TemporaryDirectory(prefix="minitune-") as folder, catching_signals(ask_to_stop) as caught:
        try:
            for rank in range(size):
                ours, theirs = context.Pipe(duplex=False)
                place = (kind, os.path.join(folder, "store"), rank, size, threads)
                child = context.Process(target=_be_a_rank, args=(work, place, dict(os.environ), theirs), name=str(rank))
                child.start()
                children[ours] = child
                theirs.close()
            outcomes: dict[int, Any] = {}
            while len(outcomes) < size:
                for pipe in wait([pipe for pipe, child in children.items() if int(child.name) not in outcomes]):
                    outcomes[int(children[pipe].name)] = _outcome(pipe, children[pipe], caught.number)
                # When one rank dies, the others soon fail for want of it. A message of ours is the cause.
                if failures := [outcome for outcome in outcomes.values() if isinstance(outcome, Exception)]:
                    raise min(failures, key=lambda failure: isinstance(failure, _Crash))
        finally:
            for child in children.values():
                child.kill()
                child.join()
    if isinstance(outcomes[0], Interrupted):
        raise Interrupted(caught.number or outcomes[0].args[0])
    result: T = outcomes[0]
    return result


class _Crash(RunError):
    """An exception that minitune did not expect, with its traceback."""


def _outcome(pipe: Any, child: Any, asked_to_stop: int) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        child.join()
    if asked_to_stop:  # before the first step, when there is nothing to save
        raise KeyboardInterrupt
    if child.exitcode >= 0:
        return RunError(f"rank {child.name} exited with {child.exitcode}. What it printed above says why.")
    hint = " The system does that when RAM runs out." * (child.exitcode == -9)
    return RunError(
        f"rank {child.name} was killed by {signal.Signals(-child.exitcode).name}.{hint} "
        "Run the same command to carry on from the last checkpoint."
    )


def _be_a_rank(work: Callable[[Ranks], Any], place: tuple[Any, ...], environ: dict[str, str], pipe: Connection) -> None:
    kind, path, rank, size, threads = place
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and passes it on as SIGTERM
    os.environ.update(({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}) | environ)
    torch.set_num_threads(threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which would outlive this process

    def leave_with_the_parent() -> None:
        wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=leave_with_the_parent, daemon=True).start()
    outcome: Any
    try:
        ranks = _join(kind, dist.FileStore(path, size), rank, size, rank)
        with _only_first_prints(ranks):
            outcome = work(ranks)
    except (UserError, RunError, Interrupted) as error:
        outcome = error
    except Exception as error:
        outcome = _Crash(f"rank {rank} failed: {type(error).__name__}: {error}\n\n{traceback.format_exc().rstrip()}")
    sys.stdout.flush()
    pipe.send(outcome)
    leave_with_the_parent()  # leaving sooner would break the other ranks' last collective
