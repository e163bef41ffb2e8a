"""A checkpoint's weights, however they are stored. A quantised weight is several tensors that are read as one.

dense   w
nf4     w (the packed bytes), w.absmax, w.quant_map, and w.quant_state.bitsandbytes__nf4 (JSON, with the
        shape); if the scales are quantised too, w.nested_absmax and w.nested_quant_map
fp8     w (e4m3), and w_scale_inv with one scale for each block of 128 x 128, as DeepSeek-V3 has
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from minitune.errors import UserError
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.layers.nf4 import NF4Weight
from minitune.models.spec import Fields
from minitune.ops.nf4 import BLOCK, NF4Parts
from minitune.weights.shards import Shards

NF4_STATE, FP8_SCALES = ".quant_state.bitsandbytes__nf4", "_scale_inv"
SIDE_TENSOR = re.compile(r"(.*\.weight)(\.(nested_)?(absmax|quant_map)|\.quant_state\.bitsandbytes__nf4|_scale_inv)")
UNQUANTISED = "Name the original model and set model.quantize=nf4, or one stored in bitsandbytes' NF4."


@dataclass(frozen=True)
class Storage:
    """What `config.json` says about the weights' format. It is read before any of them is fetched."""

    kind: str = "dense"
    fp8_block: tuple[int, ...] = ()

    @classmethod
    def read(cls, path: Path) -> Self:
        model = Fields(read_json(path), str(path))
        if model.values.get("quantization"):
            raise UserError(f"{path}: the weights are quantised for MLX, which minitune does not read. {UNQUANTISED}")
        fields = Fields(model.get("quantization_config", dict, {}), f"{path}: quantization_config")
        if not fields.values:
            return cls()
        method = fields.get("quant_method", str, "bitsandbytes")
        if method == "fp8":
            block = fields.get("weight_block_size", list, [])
            if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
                raise fields.refuse("weight_block_size", "two sizes, such as [128, 128]")
            fields.require("fmt", "e4m3")
            return cls("fp8", tuple(block))
        if method == "bitsandbytes":
            four_bits = fields.values.get("load_in_4bit") or fields.values.get("_load_in_4bit")
            method = fields.get("bnb_4bit_quant_type", str, "fp4") if four_bits else "bitsandbytes' int8"
        if method != "nf4":
            raise UserError(
                f"{path}: the weights are quantised with {method}, which minitune does not read. {UNQUANTISED}"
            )
        return cls("nf4")


class Checkpoint:
    def __init__(self, files: ModelFiles) -> None:
        self.shards, self.storage = Shards(files), Storage.read(files.config)
        self.names = [name for name in self.shards.shard_of if not self._is_side_tensor(name)]

    def _is_side_tensor(self, name: str) -> bool:
        match = SIDE_TENSOR.fullmatch(name)
        if not match or match[1] not in self.shards:
            return False
        return self.storage.kind == ("fp8" if match[2] == FP8_SCALES else "nf4")

    def shape(self, name: str) -> tuple[int, ...]:
        return self._nf4_state(name)[0] if self._is_nf4(name) else self.shards.shape(name)

    def read(self, name: str, device: torch.device) -> Tensor | NF4Weight:
        """A dense tensor may still be a view of the file."""
        if self._is_nf4(name):
            return self._read_nf4(name).to(device)
        tensor = self.shards.read(name).to(device)
        if self.storage.kind == "fp8" and tensor.dtype == torch.float8_e4m3fn:
            return self._undo_fp8(name, tensor)
        if not tensor.is_floating_point() or tensor.element_size() < 2 or name + FP8_SCALES in self.shards:
            raise self.fault(
                name, f"is stored as {tensor.dtype}, which does not fit what config.json says of quantisation"
            )
        return tensor

    def fingerprint(self) -> str:
        """Of config.json and the first bytes of up to 64 tensors: enough to tell a model from another tuning of it."""
        settings = json.dumps(read_json(self.shards.files.config), sort_keys=True)
        digest, names = hashlib.sha256(settings.encode()), sorted(self.names)
        for name in names[:: -(-len(names) // 64)]:
            digest.update(self.shards.read(name).flatten()[:1024].contiguous().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    def fault(self, name: str, problem: str) -> UserError:
        where = self.shards.path(name) if name in self.shards else self.shards.origin
        return UserError(f"{where}: {name} {problem}. Download the model again, or choose another.")

    def _side(self, name: str) -> Tensor:
        if name not in self.shards:
            raise self.fault(name, "is missing, and its quantised weight means nothing without it")
        return self.shards.read(name).clone()

    def _is_nf4(self, name: str) -> bool:
        return self.storage.kind == "nf4" and any(name + side in self.shards for side in (NF4_STATE, ".absmax"))

    def _nf4_state(self, name: str) -> tuple[tuple[int, ...], float | None]:
        """The matrix's shape, and the scales' offset if they are quantised."""
        try:
            state = json.loads(bytes(self._side(name + NF4_STATE).tolist()))
            blocks, shape = (state["blocksize"], state.get("nested_blocksize", 256)), tuple(map(int, state["shape"]))
            offset = float(state["nested_offset"]) if "nested_offset" in state else None
        except (ValueError, KeyError, TypeError):
            raise self.fault(name + NF4_STATE, "is not the JSON that bitsandbytes writes") from None
        if blocks != (BLOCK, 256):
            raise self.fault(name, f"has blocks of {blocks[0]} in groups of {blocks[1]}, and minitune reads 64 in 256")
        return shape, offset

    def _read_nf4(self, name: str) -> NF4Weight:
        shape, offset = self._nf4_state(name)
        packed = self._side(name).flatten().view(torch.uint8)  # for FSDP, some are saved under a float type
        levels, scales = self._side(f"{name}.quant_map").float(), self._side(f"{name}.absmax")
        sizes = NF4Weight.placeholder(torch.Size(shape)).parts
        if offset is None:
            parts = NF4Parts.with_plain_scales(packed, levels, scales.float())
            sizes = sizes._replace(group_scales=sizes.scale_codes)
        else:
            nested_levels, nested = (self._side(f"{name}.nested_{part}").float() for part in ("quant_map", "absmax"))
            parts = NF4Parts(packed, levels, scales, nested_levels, nested, torch.tensor([offset]))
        # The kernel trusts these sizes, and would read past the end of a part that is too short.
        fits = [part.shape for part in parts] == [part.shape for part in sizes]
        if not fits or (scales.dtype == torch.uint8) != (offset is not None):
            raise self.fault(name, f"has 4-bit codes or scales that do not fit its shape, {list(shape)}")
        return NF4Weight(parts, torch.Size(shape))

    def _undo_fp8(self, name: str, codes: Tensor) -> Tensor:
        (high, wide), scales = self.storage.fp8_block, self._side(name + FP8_SCALES).to(codes.device).float()
        rows, columns = codes.shape
        if scales.shape != (-(-rows // high), -(-columns // wide)):
            raise self.fault(name + FP8_SCALES, f"does not have one scale for each block of {high} x {wide}")
        weight = codes.float()
        for band, band_scales in zip(weight.split(high), scales, strict=True):  # the last blocks may be ragged
            band *= band_scales.repeat_interleave(wide)[:columns]
        return weight
