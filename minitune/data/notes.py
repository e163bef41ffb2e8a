"""Whatever is cut, dropped, added or guessed is counted here, and said once."""

from collections import Counter

from minitune.errors import notice


class Notes:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}

    def add(self, source: str, message: str) -> None:
        self.counts[message] += 1
        self.first.setdefault(message, source)

    def say(self) -> None:
        for message, count in self.counts.items():
            notice(f"{self.first[message]}{f' and {count - 1:,} more' if count > 1 else ''}: {message}")
