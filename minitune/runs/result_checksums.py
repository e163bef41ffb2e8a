"""Whether a finished run's weights are still as they were written. Their checksums are in its `minitune.json`."""

from pathlib import Path

from minitune.io.files import read_json
from minitune.runs.prompt_settings import FILE
from minitune.runs.state_file import file_checksum


def checksums_of(result: Path) -> dict[str, dict[str, int]]:
    return {path.name: file_checksum(path) for path in sorted(result.glob("*.safetensors"))}


def damage_to(result: Path) -> str | None:
    """A sentence, if they are not. A result with no checksums, such as an earlier release's, need only have weights."""
    stored = read_json(result / FILE).get("weights") if (result / FILE).exists() else None
    if not isinstance(stored, dict):
        return None if any(result.glob("*.safetensors")) else f"{result} has no weights."
    found = checksums_of(result)
    for name, checksum in stored.items():
        if found.get(name) != checksum:
            fate = "does not match its checksum: it is damaged, or was edited" if name in found else "is missing"
            return f"{result / name} {fate}."
    return None
