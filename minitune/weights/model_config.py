"""`config.json` and `generation_config.json` for a dense model that other programs will load and serve."""

import shutil
from pathlib import Path
from typing import Any

from minitune.io.atomic import write_json
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.models.decoder import Decoder


def write_model_config(folder: Path, model: Decoder, base: ModelFiles, bos: int | None, stops: list[int]) -> None:
    """The ids are the tokenizer's and the template's, since those in many old configs are wrong."""
    config, dtype = model.spec.export_config(read_json(base.config)), str(model.dtype).removeprefix("torch.")
    for key in ("quantization_config", "_name_or_path"):
        config.pop(key, None)
    ids: dict[str, Any] = {"bos_token_id": bos, "eos_token_id": stops[0] if len(stops) == 1 else stops or None}
    if not (isinstance(pad := config.get("pad_token_id"), int) and 0 <= pad < len(model.head)):
        ids["pad_token_id"] = None
    config |= ids | {"dtype": dtype, "torch_dtype": dtype, "vocab_size": len(model.head)}
    config["tie_word_embeddings"] = model.spec.tied
    if rotary := model.spec.rotary:  # transformers 5 reads the last of these, and earlier versions the first two
        scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {}) | {"rope_type": rotary.kind}
        scaling.pop("rope_theta", None)
        config["rope_theta"] = rotary.theta
        config["rope_scaling"] = None if rotary.kind == "default" else scaling | {"type": rotary.kind}
        config["rope_parameters"] = scaling | {"rope_theta": rotary.theta}
    for module in {name.partition(".")[0] for name in config.get("auto_map", {}).values() if isinstance(name, str)}:
        if module.isidentifier() and (code := base.find(f"{module}.py")):  # copied, and never run
            shutil.copyfile(code, folder / code.name)
    write_json(folder / "config.json", config)
    theirs = read_json(path) if (path := base.find("generation_config.json")) else {}
    theirs.pop("_from_model_config", None)
    write_json(folder / "generation_config.json", theirs | ids)
