"""Making the next item while this one is in use."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made on another thread, one ahead of the caller."""
    with ThreadPoolExecutor(1) as thread:
        item = thread.submit(next, items, None).result()
        while item is not None:
            coming = thread.submit(next, items, None)
            yield item
            item = coming.result()
