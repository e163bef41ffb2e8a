"""`train.devices=N`: starting a process for each device, and watching over them."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from tqdm import tqdm

from minitune.distributed.group import join, only_main_prints
from minitune.distributed.ranks import Ranks
from minitune.errors import Interrupted, RunError, UserError, first_line
from minitune.io.process import Caught, catching_signals, ignore_broken_pipe, left_to_the_parent

T = TypeVar("T")
START_METHOD = "spawn"  # CUDA does not survive a fork


@dataclass(frozen=True)
class _Assignment:
    """Who a new process is to be."""

    kind: str  # of device
    store: str  # the file through which the ranks find each other
    rank: int
    world_size: int
    threads: int
    environ: dict[str, str]


@dataclass(frozen=True)
class _Message:
    """What rank 0 sends to the caller while it works. Anything else on a rank's pipe is its outcome."""

    value: Any


class _Crash(RunError):
    """An exception that minitune did not expect, with its traceback."""


def start_ranks(
    kind: str, world_size: int, work: Callable[[Ranks], T], on_message: Callable[[Any], object] | None
) -> T:
    """This process only watches: it passes on a request to stop, and ends every rank if one fails."""
    context: Any = multiprocessing.get_context(START_METHOD)
    threads = max(1, torch.get_num_threads() // world_size)
    children: dict[Any, Any] = {}  # by the pipe that each answers on, in the order of their ranks

    def ask_to_stop() -> None:
        for child in children.values():
            child.terminate()

    with tempfile.TemporaryDirectory(prefix="minitune-") as folder, catching_signals(ask_to_stop) as caught:
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe(duplex=False)
                store = os.path.join(folder, "store")
                assignment = _Assignment(kind, store, rank, world_size, threads, dict(os.environ))
                with _pickled(work) as pickled_work:
                    child = context.Process(target=_be_a_rank, args=(pickled_work, assignment, theirs), name=str(rank))
                    child.start()
                children[ours] = child
                theirs.close()
            outcome = _wait_for_all(children, caught, on_message)
        finally:
            for child in children.values():
                child.kill()
                child.join()
    if isinstance(outcome, Interrupted):
        raise Interrupted(caught.number or outcome.args[0])
    result: T = outcome
    return result


def _wait_for_all(children: dict[Any, Any], caught: Caught, on_message: Callable[[Any], object] | None) -> Any:
    """Returns rank 0's outcome."""
    outcomes: dict[Any, Any] = {}
    while len(outcomes) < len(children):
        for pipe in wait([pipe for pipe in children if pipe not in outcomes]):
            received = _receive(pipe, children[pipe], caught.number)
            if not isinstance(received, _Message):
                outcomes[pipe] = received
            elif on_message is not None:
                on_message(received.value)
        # When one rank dies, the others soon fail for want of it. A message of ours is the cause.
        failures = [outcome for outcome in outcomes.values() if isinstance(outcome, Exception)]
        if failures:
            raise min(failures, key=lambda failure: isinstance(failure, _Crash))
    return outcomes[next(iter(children))]


def _receive(pipe: Any, child: Any, asked_to_stop: int) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        child.join()
    if asked_to_stop:  # before the first step, when there is nothing to save
        raise KeyboardInterrupt
    if child.exitcode >= 0:
        return RunError(f"rank {child.name} exited with {child.exitcode}. What it printed above says why.")
    hint = " The system does that when RAM runs out." if child.exitcode == -9 else ""
    return RunError(
        f"rank {child.name} was killed by {signal.Signals(-child.exitcode).name}.{hint} "
        "Run the same command to carry on from the last checkpoint."
    )


@contextmanager
def _pickled(work: object) -> Iterator[bytes]:
    """Python runs the main script again in each new process, unless it is hidden. A notebook has none to run."""
    main = sys.modules["__main__"]
    try:
        pickled = cloudpickle.dumps(work)  # it sends the main script's functions whole
        stand_in = ModuleType("__main__")
    except Exception as error:  # one of them uses a lock or an open file, say
        pickled = _pickled_by_name(work, main, error)
        stand_in = main
    sys.modules["__main__"] = stand_in
    try:
        yield pickled
    finally:
        sys.modules["__main__"] = main


def _pickled_by_name(work: object, main: ModuleType, cause: Exception) -> bytes:
    if os.path.isfile(getattr(main, "__file__", "")):
        with suppress(pickle.PicklingError, AttributeError, TypeError):
            return pickle.dumps(work)
    raise UserError(
        f"the objective, the optimizer or a patch cannot be sent to the other ranks ({first_line(cause)}). "
        "Move it to the top level of a file."
    ) from None


def _be_a_rank(pickled_work: bytes, assignment: _Assignment, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, left_to_the_parent)
    os.environ.update(assignment.environ)
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(assignment.threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which would outlive this process

    def leave_with_the_parent() -> None:
        wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=leave_with_the_parent, daemon=True).start()
    rank = assignment.rank
    outcome: Any
    try:
        store = dist.FileStore(assignment.store, assignment.world_size)
        ranks = join(assignment.kind, store, rank, assignment.world_size, rank)
        if ranks.is_main:
            ranks = replace(ranks, to_caller=lambda value: pipe.send(_Message(value)))
        with ignore_broken_pipe("stdout", "stderr"), only_main_prints(ranks):
            outcome = pickle.loads(pickled_work)(ranks)
    except (UserError, RunError, Interrupted) as error:
        outcome = error
    except Exception as error:
        outcome = _Crash(f"rank {rank} failed: {type(error).__name__}: {error}\n\n{traceback.format_exc().rstrip()}")
    pipe.send(outcome)
    leave_with_the_parent()  # leaving sooner would break the other ranks' last collective
