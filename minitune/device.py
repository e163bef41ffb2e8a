"""The few calls that depend on which device there is: copies, random numbers and CUDA graphs.

Each also works on the meta device, where the planner traces a step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from minitune.hardware import CPU

PINNED_BYTES = 2**24  # the largest block of pinned RAM to ask for. PyTorch rounds each up to a power of two.


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host. From pinned memory, the copy does not wait for the GPU's queue to drain."""
    if device.type == "cuda" and tensor.nbytes <= PINNED_BYTES:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@cache
def constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """A tensor that is made once and stays on the device, where a CUDA graph can read it at every replay.

    It outlives whatever first asks for it, so it is an ordinary tensor even inside the planner's trace.
    """
    with _disable_current_modes(), torch.inference_mode(False):
        return torch.tensor(values, device=device)


def to_host(numbers: dict[str, Tensor]) -> dict[str, float]:
    """Read scalars back, all in one wait for the device."""
    stacked = torch.stack([number.float() for number in numbers.values()])
    return dict(zip(numbers, stacked.tolist(), strict=True))


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """In here, random numbers follow from `seed`. Afterwards the caller's own go on from where they were."""
    gpus = [device] if device.type in ("cuda", "mps") else []
    with torch.random.fork_rng(gpus, device_type="mps" if device.type == "mps" else "cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:  # `torch.manual_seed` would seed every other GPU too
            torch.get_device_module(gpu).manual_seed(seed)
        yield


def pinned_page(piece: Tensor) -> Tensor:
    """Room on the host for a flat `piece`, at the start of a block of PINNED_BYTES.

    A GPU can copy to and from pinned memory with no help from the CPU.
    """
    pinned = piece.is_cuda or is_traced(piece)
    page = torch.empty(PINNED_BYTES // piece.itemsize, dtype=piece.dtype, device="cpu", pin_memory=pinned)
    return page[: len(piece)]


class AsyncCopy:
    """Copies between a GPU and pinned host memory, on a stream of their own, so that the GPU computes meanwhile."""

    def __init__(self, sources: Sequence[Tensor], targets: Sequence[Tensor], gpu: torch.device) -> None:
        self.tensors = (sources, targets)  # their memory must not be reused before the copies are done
        self.done: torch.cuda.Event | None = None
        if gpu.type != "cuda":
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source)
            return

        stream = _copy_stream(gpu)
        stream.wait_stream(torch.cuda.current_stream(gpu))  # which may still be computing the sources
        with torch.cuda.stream(stream):
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)
        self.done = stream.record_event()

    def wait(self) -> None:
        """The GPU's later work waits for the copies. The host does not."""
        if self.done:
            self.done.wait()

    @staticmethod
    def finish_all(gpu: torch.device) -> None:
        """The host waits for every copy so far."""
        if gpu.type == "cuda":
            _copy_stream(gpu).synchronize()


@cache
def _copy_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


def can_capture_graph(device: torch.device) -> bool:
    return device.type == "cuda"


def capture_graph(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Records what `run` launches, and runs none of it. Each call of the result does, into the same output."""
    graph = torch.cuda.CUDAGraph()
    # The outer stream is put back even if recording fails. Other threads, such as NCCL's, may go on meanwhile.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = run()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def is_traced(tensor: Tensor) -> bool:
    """It has a shape and no values: it is on the meta device, perhaps posing as on another."""
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def group_sizes(counts: Tensor, total: int) -> list[int]:
    """How many rows each expert got. The meta device has no values, so there they are dealt evenly."""
    if is_traced(counts):
        return [(total + i) // len(counts) for i in range(len(counts))]
    return counts.tolist()
