"""An agent's file, for whole runs."""

import asyncio
import os
import random
import threading

calls = []


def stock(part: str) -> int:
    """Counts.

    Args:
        part: Its name.
    """
    calls.append(part)
    return 3 * len(part)


class Desk:
    def reset(self, level, **row):
        self.said = []
        self.level = level
        if os.environ.get("FAILS_AT") == str(level):
            raise KeyError(level)

    async def on_message(self, text):
        await asyncio.sleep(random.SystemRandom().random() * float(os.environ.get("DELAY", 0)))
        self.said.append(text)
        return "Go on." if len(self.said) <= self.level % 3 else None

    def get_reward(self):
        return len("".join(self.said)) % 7


class Locked(Desk):
    def __init__(self):
        self.lock = threading.Lock()


def turns_taken(environments, **_):
    return [len(one.said) for one in environments]


def has_seen_calls(completions):
    return [bool(calls)] * len(completions)
