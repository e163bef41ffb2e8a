"""`config.json` and `generation_config.json` for a dense model that other programs will load and serve."""

import shutil
from pathlib import Path
from typing import Any

from minitune.io.atomic import write_json
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.models.decoder import Decoder
from minitune.models.rotary import Rotary


def write_model_config(folder: Path, model: Decoder, base: ModelFiles, bos: int | None, stops: list[int]) -> None:
    """The ids are the tokenizer's and the template's, since those in many old configs are wrong."""
    config = model.spec.export_config(read_json(base.config))
    config.pop("quantization_config", None)
    config.pop("_name_or_path", None)

    vocab = len(model.head)
    token_ids = _token_ids(bos, stops, config.get("pad_token_id"), vocab)
    config.update(token_ids)

    dtype = str(model.dtype).removeprefix("torch.")
    config["dtype"] = dtype
    config["torch_dtype"] = dtype  # its name before transformers 5
    config["vocab_size"] = vocab
    config["tie_word_embeddings"] = model.spec.tied
    if model.spec.rotary:
        config.update(_rope_settings(config, model.spec.rotary))

    _copy_model_code(config, base, folder)
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", _generation_config(base) | token_ids)


def _token_ids(bos: int | None, stops: list[int], pad: Any, vocab: int) -> dict[str, Any]:
    """The ids to overwrite. The base model's padding id is left alone, if it is a real token's."""
    ids: dict[str, Any] = {"bos_token_id": bos}
    if len(stops) == 1:
        ids["eos_token_id"] = stops[0]
    else:
        ids["eos_token_id"] = stops or None
    pad_is_a_token = isinstance(pad, int) and 0 <= pad < vocab
    if not pad_is_a_token:
        ids["pad_token_id"] = None
    return ids


def _rope_settings(config: dict[str, Any], rotary: Rotary) -> dict[str, Any]:
    """transformers 5 reads `rope_parameters`, and earlier versions the other two."""
    scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    scaling["rope_type"] = rotary.kind
    scaling.pop("rope_theta", None)
    return {
        "rope_theta": rotary.theta,
        "rope_scaling": None if rotary.kind == "default" else scaling | {"type": rotary.kind},
        "rope_parameters": scaling | {"rope_theta": rotary.theta},
    }


def _copy_model_code(config: dict[str, Any], base: ModelFiles, folder: Path) -> None:
    """The Python files that `auto_map` names, as in "modeling_x.Model". They are copied, and never run."""
    classes = config.get("auto_map", {}).values()
    modules = {name.partition(".")[0] for name in classes if isinstance(name, str)}
    for module in modules:
        if not module.isidentifier():  # a path, or another repository's code
            continue
        code = base.find(f"{module}.py")
        if code is not None:
            shutil.copyfile(code, folder / code.name)


def _generation_config(base: ModelFiles) -> dict[str, Any]:
    path = base.find("generation_config.json")
    if path is None:
        return {}
    settings = read_json(path)
    settings.pop("_from_model_config", None)
    return settings
