"""Whatever is cut, dropped, added or guessed is counted here, and said once."""

from collections import Counter

MOST_VARIATIONS = 10  # of notes that open with the same word
MOST_PLACES = 3
MOST_MISREAD = 10


class Notes:
    """Messages about the data, each with how often it came up and the first places where it did."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, list[str]] = {}
        self.misread_count = 0
        self.misread_places: list[str] = []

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

    def misread(self, source: str) -> None:
        """A run from before format 3 took other text from this row. It is reported only if such a run is resumed."""
        if source in self.misread_places[-1:]:
            return
        self.misread_count += 1
        self.misread_places = [*self.misread_places[:MOST_MISREAD], source]  # the first few, and the latest

    def lines(self) -> list[str]:
        lines = []
        for message, count in self.counts.items():
            where = ", ".join(self.places[message])
            if count > 1:
                where += f" ({count:,} in all)"
            lines.append(f"{where}: {message}")
        return lines
