"""Whatever is cut, dropped, added or guessed is counted here, and said once."""

from collections import Counter

MOST_KINDS, MOST_PLACES = 50, 3


class Notes:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.skipped = 0  # bad rows
        self.places: dict[str, list[str]] = {}

    def add(self, source: str, message: str) -> None:
        if message not in self.counts and len(self.counts) >= MOST_KINDS:
            message = "notes of further kinds, which are not listed."
        self.counts[message] += 1
        if len(places := self.places.setdefault(message, [])) < MOST_PLACES and source not in places:
            places.append(source)

    def lines(self) -> list[str]:
        return [
            f"{', '.join(self.places[message])}{f' ({count:,} in all)' if count > 1 else ''}: {message}"
            for message, count in self.counts.items()
        ]
