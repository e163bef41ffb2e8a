"""`config.json` and `generation_config.json` for a dense model that other programs will load and serve."""

import re
import shutil
from pathlib import Path
from typing import Any

from minitune.io.atomic import write_json
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.models.decoder import Decoder
from minitune.models.reward_model import ARCHITECTURE
from minitune.models.rotary import Rotary

# These change even a greedy answer, so a server that followed them would not give the answers that were scored.
NOT_AS_SCORED = re.compile(
    r".*penalty.*|.*no_repeat.*|.*suppress_tokens|bad_words_ids|sequence_bias|forced_.*|min_(length|new_tokens)|"
    r"num_beam.*|_from_model_config"
)


def write_model_config(folder: Path, model: Decoder, base: ModelFiles, bos: int | None, stops: list[int]) -> None:
    """The ids are the tokenizer's and the template's, since those in many old configs are wrong."""
    config = model.spec.export_config(read_json(base.config))
    config.pop("quantization_config", None)
    config.pop("_name_or_path", None)

    vocab = len(model.head)
    token_ids = {"bos_token_id": bos, "eos_token_id": stops[0] if len(stops) == 1 else stops or None}
    dtype = str(model.dtype).removeprefix("torch.")
    settings: dict[str, Any] = {
        "dtype": dtype,
        "torch_dtype": dtype,  # its name before transformers 5
        "tie_word_embeddings": model.spec.tied,
    }
    settings |= token_ids
    config = _with_real_padding(config, vocab) | settings
    if model.spec.multimodal:
        config["text_config"] = _with_real_padding(config["text_config"], vocab) | settings | {"vocab_size": vocab}
    else:
        config["vocab_size"] = vocab
        if model.spec.rotary and model.spec.rewrites_rope_keys:
            config.update(_rope_settings(config, model.spec.rotary))

    _copy_code(code_files(config), base, folder)
    if model.spec.reward_head:
        write_json(folder / "config.json", config | _as_reward_model(config))
        return
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", _with_real_padding(_generation_config(base), vocab) | token_ids)


def _as_reward_model(config: dict[str, Any]) -> dict[str, Any]:
    (name, *_) = config.get("architectures") or ["AutoModelForCausalLM"]
    text = "Text" if config["model_type"].endswith("_text") else ""  # as in Gemma3TextForSequenceClassification
    name = re.sub("For(CausalLM|ConditionalGeneration)$", text + ARCHITECTURE, name)
    return {"architectures": [name], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def _with_real_padding(settings: dict[str, Any], vocab: int) -> dict[str, Any]:
    """Each file keeps its own padding id, unless that is no token's, as the -1 of old configs is not."""
    pad = settings.get("pad_token_id")
    if pad is None or (isinstance(pad, int) and 0 <= pad < vocab):
        return settings
    return settings | {"pad_token_id": None}


def _rope_settings(config: dict[str, Any], rotary: Rotary) -> dict[str, Any]:
    """transformers 5 reads `rope_parameters`, and earlier versions the other two."""
    scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if not scaling and rotary.kind != "default":  # the family's own default, which stays unspoken
        return {}
    scaling["rope_type"] = rotary.kind
    scaling.pop("rope_theta", None)
    return {
        "rope_theta": rotary.theta,
        "rope_scaling": None if rotary.kind == "default" else scaling | {"type": rotary.kind},
        "rope_parameters": scaling | {"rope_theta": rotary.theta},
    }


def code_files(config: dict[str, Any]) -> set[str]:
    """The Python files that `auto_map` names, as in "modeling_x.Model"."""
    classes = config.get("auto_map")
    names = classes.values() if isinstance(classes, dict) else []
    modules = {name.partition(".")[0] for name in names if isinstance(name, str)}
    return {f"{module}.py" for module in modules if module.isidentifier()}  # not a path, or another repository's code


def _copy_code(names: set[str], base: ModelFiles, folder: Path) -> None:
    """Those files that the base has. They are never run."""
    for name in names:
        path = base.find(name)
        if path is not None:
            shutil.copyfile(path, folder / name)


def _generation_config(base: ModelFiles) -> dict[str, Any]:
    path = base.find("generation_config.json")
    if path is None:
        return {}
    return {key: value for key, value in read_json(path).items() if not NOT_AS_SCORED.fullmatch(key)}
