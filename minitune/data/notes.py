"""Whatever is cut, dropped, added or guessed is counted here, and said once."""

from collections import Counter

MOST_VARIATIONS = 10  # of notes that open with the same word
MOST_PLACES = 3


class Notes:
    """Messages about the data, each with how often it came up and the first places where it did."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, list[str]] = {}
        self.first_left_out: str | None = None  # why, as an error would say it, in case no example is left

    def add(self, source: str, message: str) -> None:
        if message not in self.counts:  # many variations on one note must not crowd out the others
            opening = message.split()[0]
            variations = [other for other in self.counts if other.startswith(opening)]
            if len(variations) >= MOST_VARIATIONS:
                message = f"{opening} ... (further notes like those above)"
        self.counts[message] += 1
        places = self.places.setdefault(message, [])
        if len(places) < MOST_PLACES and source not in places:
            places.append(source)

    def left_out(self, source: str, message: str, as_error: str) -> None:
        self.add(source, message)
        self.first_left_out = self.first_left_out or as_error

    def lines(self) -> list[str]:
        lines = []
        for message, count in self.counts.items():
            where = ", ".join(self.places[message])
            if count > 1:
                where += f" ({count:,} in all)"
            lines.append(f"{where}: {message}")
        return lines
