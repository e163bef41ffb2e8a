"""What a run was for: the adapter, or the whole model, with its tokenizer and the checksums of its weights."""

from pathlib import Path

from minitune.data.questions import PromptFormat
from minitune.data.templates.template import ChatTemplate, save_tokenizer
from minitune.io.files import read_json
from minitune.models.decoder import Decoder
from minitune.store.checkpoint import file_checksum
from minitune.store.prompt_settings import FILE, write_prompt_settings
from minitune.weights.peft_format import BASE, QUANTIZE
from minitune.weights.save import save_adapter, save_model
from minitune.weights.source import ModelSource


def write_result(
    model: Decoder,
    source: ModelSource,
    template: ChatTemplate | None,
    prompts: PromptFormat | None,
    folder: Path | None,
) -> None:
    """A rank with no `folder` only helps to gather the weights."""
    if source.config.train.method == "lora":
        about_base = {BASE: source.identity(model).value, QUANTIZE: "nf4" if source.nf4 else "auto"} if folder else None
        save_adapter(model, source.files, folder, about_base)
    else:
        save_model(model, source.files, folder, source.tokenizer.bos, source.stop_tokens(template))
    if folder:
        save_tokenizer(folder, source.tokenizer, template)
        source.save_processor(folder)
        data = source.config.data
        labels = source.config.eval.labels
        write_prompt_settings(
            folder, data.shared_mapping() or data, prompts, weights=checksums_of(folder), labels=labels
        )


def checksums_of(result: Path) -> dict[str, dict[str, int]]:
    return {path.name: file_checksum(path) for path in sorted(result.glob("*.safetensors"))}


def damage_to(result: Path) -> str | None:
    """A sentence, if its weights are not as they were written. One with no checksums need only have weights."""
    stored = read_json(result / FILE).get("weights") if (result / FILE).exists() else None
    if not isinstance(stored, dict):
        return None if any(result.glob("*.safetensors")) else f"{result} has no weights."
    found = checksums_of(result)
    for name, checksum in stored.items():
        if found.get(name) != checksum:
            fate = "does not match its checksum: it is damaged, or was edited" if name in found else "is missing"
            return f"{result / name} {fate}."
    return None
