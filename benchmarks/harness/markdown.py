"""Tables and blocks of output, in Markdown."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = []
    for row in (header, ["---"] * len(header), *rows):
        cells = [cell.replace("|", "\\|").replace("\n", " ") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def end_of(output: str, lines: int = 40) -> str:
    """The last lines, as a block of code. Of a line that a progress bar wrote over, only its last state."""
    shown = [line.rstrip().rpartition("\r")[2] for line in output.strip().split("\n")]
    return "\n".join(["````text", *shown[-lines:], "````"])
