"""Whatever is cut, dropped, added or guessed is counted here, and said once."""

from collections import Counter

MOST_KINDS, MOST_PLACES = 10, 3


class Notes:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.skipped = 0  # bad rows
        self.places: dict[str, list[str]] = {}

    def add(self, source: str, message: str) -> None:
        if message not in self.counts:  # many variations on one note must not crowd out the others
            opening = message.split()[0]
            if sum(other.startswith(opening) for other in self.counts) >= MOST_KINDS:
                message = f"{opening} ... (further notes like those above)"
        self.counts[message] += 1
        if len(places := self.places.setdefault(message, [])) < MOST_PLACES and source not in places:
            places.append(source)

    def lines(self) -> list[str]:
        return [
            f"{', '.join(self.places[message])}{f' ({count:,} in all)' if count > 1 else ''}: {message}"
            for message, count in self.counts.items()
        ]
