"""`train.devices=N`: starting a process for each device, and watching over them."""

import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from minitune.distributed.group import join, only_main_prints
from minitune.distributed.ranks import Ranks
from minitune.errors import Interrupted, RunError, UserError
from minitune.io.signals import catching_signals, left_to_the_parent

T = TypeVar("T")
START_METHOD = "spawn"  # CUDA does not survive a fork


def start_ranks(kind: str, size: int, work: Callable[[Ranks], T]) -> T:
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
                with _pickled(work) as orders:
                    child = context.Process(
                        target=_be_a_rank, args=(orders, place, dict(os.environ), theirs), name=str(rank)
                    )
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


@contextmanager
def _pickled(work: object) -> Iterator[bytes]:
    """Python runs the main script again in each new process. A notebook has none, so it is hidden if possible."""
    main = sys.modules["__main__"]
    try:
        orders = importlib.import_module("cloudpickle").dumps(work)  # it sends a notebook's functions whole
    except ImportError:
        try:
            orders = pickle.dumps(work)
        except (pickle.PicklingError, AttributeError):
            orders = b""
        if b"__main__" in orders and os.path.isfile(getattr(main, "__file__", "")):
            yield orders
            return
        if not orders or b"__main__" in orders:
            raise UserError(
                "the objective or the optimizer cannot be sent to the other ranks, as it is not at the top of a file. "
                "Move it to one, or run `pip install cloudpickle`."
            ) from None
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield orders
    finally:
        sys.modules["__main__"] = main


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


def _be_a_rank(orders: bytes, place: tuple[Any, ...], environ: dict[str, str], pipe: Connection) -> None:
    kind, path, rank, size, threads = place
    signal.signal(signal.SIGINT, left_to_the_parent)
    os.environ.update(({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}) | environ)
    torch.set_num_threads(threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which would outlive this process

    def leave_with_the_parent() -> None:
        wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=leave_with_the_parent, daemon=True).start()
    outcome: Any
    try:
        ranks = join(kind, dist.FileStore(path, size), rank, size, rank)
        with only_main_prints(ranks):
            outcome = pickle.loads(orders)(ranks)
    except (UserError, RunError, Interrupted) as error:
        outcome = error
    except Exception as error:
        outcome = _Crash(f"rank {rank} failed: {type(error).__name__}: {error}\n\n{traceback.format_exc().rstrip()}")
    sys.stdout.flush()
    pipe.send(outcome)
    leave_with_the_parent()  # leaving sooner would break the other ranks' last collective
