"""What one rendering of a chat template may cost.

Sizes are in characters. The limits grow with the chat, and with the square of its turns, since some stock templates
look at every later message for each message.
"""

import math
from collections.abc import ItemsView, KeysView, ValuesView
from contextvars import ContextVar
from time import monotonic, thread_time
from typing import Any

MOST_STEPS = 1_000_000  # passes through a loop, calls, filters and joins
MOST_SIZE = 4_000_000  # of one value, such as the whole text
MOST_MADE = 50_000_000  # of all values together
MOST_SECONDS = 3.0  # of the processor's time, for steps that are few and slow
SECONDS_PER_STEP = 5e-6
QUICK_SECONDS = 0.05  # a rendering that ends sooner is spared the measuring of its chat
CHECK_EVERY = 4000  # characters made
ITEM_SIZE = 16  # what a place in a list counts as, and the least that a step does
MOST_REMEMBERED = 100
COLLECTIONS = (list, tuple, set, KeysView, ValuesView, ItemsView)


class OverBudget(Exception):
    """A template has passed a limit. The message says which."""


class Budget:
    """The steps, memory and time that one rendering has used, and may use."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.variables = variables
        self.steps = 0
        self.made = 0
        self.most_steps = MOST_STEPS
        self.most_size = MOST_SIZE
        self.most_made = MOST_MADE
        self.most_seconds = MOST_SECONDS
        self.next_check = CHECK_EVERY
        self.quick_until = monotonic() + QUICK_SECONDS
        self.started: float | None = None  # the processor's time when the limits grew
        self.sizes: dict[int, tuple[Any, int]] = {}  # by id. The value is kept, so that its id is not used again.

    def spend(self, size: int) -> None:
        """One step, which makes a value of this size."""
        self.steps += 1
        self.made += size + ITEM_SIZE
        if self.made > self.next_check:
            self.check(size)

    def check(self, size: int) -> None:
        """Refuses to go on past a limit. `size` is that of a value that has been made, or is about to be."""
        self.next_check = self.made + CHECK_EVERY
        if self.started is None:
            if not self._limit_passed(size) and monotonic() < self.quick_until:
                return
            self._grow_with_chat()
            self.started = thread_time()
        problem = self._limit_passed(size)
        if problem:
            raise OverBudget(problem)
        if thread_time() - self.started > self.most_seconds:
            raise OverBudget(f"takes more than {self.most_seconds:,.0f} seconds")

    def expect(self, size: int) -> None:
        """Refuses a value that is too large before it is made."""
        if size > CHECK_EVERY:
            self.check(size)

    def _limit_passed(self, size: int) -> str | None:
        if size > self.most_size:
            return f"makes a value of more than {self.most_size:,} characters"
        if self.steps > self.most_steps:
            return f"takes more than {self.most_steps:,} steps"
        if self.made > self.most_made:
            return f"makes more than {self.most_made:,} characters in all"
        return None

    def _grow_with_chat(self) -> None:
        size = measure(self.variables, math.inf)
        turns = len(self.variables["messages"])
        more_steps = size + 4 * turns**2
        self.most_steps += more_steps
        self.most_size += 10 * size
        self.most_made += (50 + turns) * size + ITEM_SIZE * more_steps
        self.most_seconds += SECONDS_PER_STEP * more_steps

    def size_of(self, value: Any) -> int:
        """About its length when written out. A list that holds another twice counts it twice."""
        if isinstance(value, str):
            return len(value)
        if isinstance(value, int):
            return size_of_number(value.bit_length())
        if id(value) in self.sizes:
            return self.sizes[id(value)][1]
        size = measure(value, self.most_size)
        if size > self.most_size:
            self.check(size)  # it may raise the limit
            size = measure(value, self.most_size)
        self.remember(value, size)
        return size

    def remember(self, value: Any, size: int) -> None:
        """Spares a list that grows by one message at a time from being measured whole each time."""
        if len(self.sizes) > MOST_REMEMBERED:
            self.sizes.clear()
        self.sizes[id(value)] = (value, size)


BUDGET: ContextVar[Budget] = ContextVar("budget")  # of the rendering that this thread is in


def measure(value: Any, limit: float) -> int:
    """Stops once it is past `limit`."""
    size = 0
    pending = [value]
    while pending and size <= limit:
        value = pending.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, int):
            size += size_of_number(value.bit_length())
        elif isinstance(value, dict):
            size += ITEM_SIZE * len(value)
            pending.extend(value.keys())
            pending.extend(value.values())
        elif isinstance(value, COLLECTIONS):
            size += ITEM_SIZE * len(value)
            pending.extend(value)
    return size


def size_of_number(bits: int) -> int:
    """Arithmetic on a long number takes the square of its length."""
    return bits // 3 + bits**2 // 1000
