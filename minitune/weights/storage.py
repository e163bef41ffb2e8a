"""The format that a checkpoint's weights are stored in. It is found before any of them is fetched.

`config.json` says what it is, but the tensors decide: a model that was merged after QLoRA is dense, and often keeps
the `quantization_config` of its base.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from minitune.errors import UserError
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.models.fields import Fields
from minitune.weights.shards import MODEL_FILES, SINGLE, Shards

# Every quantised format keeps scales or codes beside its weights, in tensors whose names end in one of these.
SIGN_OF_QUANTISING = re.compile(r"\.weight[._]|\.(qweight|qzeros|scales?|SCB|codes|W_q)$|_proj_scales$")
UNQUANTISED = "Name the original model and set model.quantize=nf4, or one stored in bitsandbytes' NF4."


@dataclass(frozen=True)
class Storage:
    """A format of weights that minitune reads."""

    kind: str = "dense"  # or nf4, fp8 or mxfp4
    fp8_block: tuple[int, ...] = ()  # none, where a whole tensor has one scale
    stale: str | None = None  # the format that config.json names, if the weights are dense all the same

    @classmethod
    def of(cls, files: ModelFiles) -> Self:
        is_said_to_be_dense = _method(files.config) is None
        return cls.read(files.config, None if is_said_to_be_dense else _peek_at_names(files))

    @classmethod
    def read(cls, path: Path, names: Iterable[str] | None = None) -> Self:
        """`path` is config.json, and `names` are those of the stored tensors, if they are known."""
        method = _method(path)
        if method is None:
            return cls()
        if names is not None and not any(SIGN_OF_QUANTISING.search(name) for name in names):
            return cls(stale=method)
        if method == "fp8":
            return cls("fp8", _fp8_block(_quantization_config(path)))
        if method == "mxfp4" and read_json(path).get("model_type") == "gpt_oss":
            return cls("mxfp4")
        if method != "nf4":
            raise UserError(
                f"{path}: the weights are quantised with {method}, which minitune does not read. {UNQUANTISED}"
            )
        return cls("nf4")


def _quantization_config(path: Path) -> Fields:
    return Fields(read_json(path), str(path)).section("quantization_config")


def _method(path: Path) -> str | None:
    """What config.json says that the weights are quantised with."""
    if read_json(path).get("quantization"):
        return "MLX"
    fields = _quantization_config(path)
    if not fields.values:
        return None
    method = fields.get("quant_method", str, "bitsandbytes")
    if method != "bitsandbytes":
        return method
    if fields.values.get("load_in_4bit") or fields.values.get("_load_in_4bit"):
        return fields.get("bnb_4bit_quant_type", str, "fp4")
    return "bitsandbytes' int8"


def _fp8_block(fields: Fields) -> tuple[int, ...]:
    fields.require("fmt", "e4m3")
    if fields.values.get("weight_block_size", []) is None:
        return ()
    block = fields.get("weight_block_size", list, [])
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise fields.refuse("weight_block_size", "two sizes, such as [128, 128]")
    return tuple(block)


def _peek_at_names(files: ModelFiles) -> list[str] | None:
    """From a file that is here, an index, or the header of a file on the hub. None if there is none of these."""
    for filename in MODEL_FILES:
        is_on_hub = filename in (files.listing or ())
        if (files.folder / filename).exists() or (is_on_hub and filename.endswith(".json")):
            try:
                return list(Shards(files, (filename,)).shard_of)
            except UserError:  # such as a Git LFS pointer. A plan needs no weights, and loading will name the fault.
                return None
        if is_on_hub:
            return _names_in_header(files) if filename == SINGLE else None
    return None


def _names_in_header(files: ModelFiles) -> list[str] | None:
    from huggingface_hub import HfApi

    try:
        return list(HfApi().parse_safetensors_file_metadata(files.name, SINGLE, revision=files.revision).tensors)
    except Exception:  # any of the HTTP client's errors. The download will meet it again, and name it.
        return None
