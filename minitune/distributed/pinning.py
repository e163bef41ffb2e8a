"""Pinning offloaded shards where they lie, so that a GPU can fetch them beside its compute.

`Tensor.pin_memory` makes a copy, in a block that is rounded up to a power of two. With the original, that is up to
three times the RAM. Here the driver is asked to lock the tensor's own pages, which takes none.
"""

import weakref
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from minitune.errors import logger

SMALLEST = 2**20  # bytes. The driver copies less than this quickly from anywhere.
FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


def pin_in_place(tensors: Iterable[Tensor]) -> None:
    """Each stays pinned until it is freed. If the system will pin no more, the rest work as they are."""
    runtime = torch.cuda.cudart()
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    for address, storage in storages.items():
        if storage.nbytes() < SMALLEST:
            continue
        error = int(runtime.cudaHostRegister(address, storage.nbytes(), FOR_EVERY_GPU))
        if error:
            _clear_last_error()
            logger.warning(
                f"Not all offloaded weights can be pinned in RAM (CUDA error {error}): same results, less speed."
            )
            return
        unpin = weakref.finalize(storage, runtime.cudaHostUnregister, address)
        unpin.atexit = False  # by then CUDA may have shut down


def _clear_last_error() -> None:
    """CUDA keeps an error until it is read, and PyTorch reads it after its next launch, whatever that is."""
    with suppress(RuntimeError):
        torch.ones(1, device="cuda")
