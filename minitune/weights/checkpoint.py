"""A checkpoint's weights, however they are stored. A quantised weight is several tensors that are read as one.

dense   w
nf4     w (the packed bytes), w.absmax, w.quant_map, and w.quant_state.bitsandbytes__nf4 (JSON, with the
        shape); if the scales are quantised too, w.nested_absmax and w.nested_quant_map
fp8     w (e4m3), and w_scale_inv with one scale for each block of 128 x 128, as DeepSeek-V3 has, or one for all
mxfp4   w_blocks and w_scales, each for all of a layer's experts, as gpt-oss has
"""

import json
import math
import re
import zlib
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from minitune.errors import UserError
from minitune.io.hub import ModelFiles
from minitune.ops.mxfp4 import MXFP4_BLOCK, as_nf4_parts
from minitune.ops.nf4 import BLOCK, NF4Parts, NF4Weight
from minitune.weights.shards import Shards
from minitune.weights.storage import Storage

NF4_STATE = ".quant_state.bitsandbytes__nf4"
FP8_SCALES = "_scale_inv"
FP8_INPUT_SCALE = ".activation_scale"  # for servers that run in FP8. Dense weights have no use for it.
MXFP4_CODES = "_blocks"
MXFP4_SCALES = "_scales"
# A side tensor is one that belongs to a quantised weight, and is named after it.
SIDE_TENSOR = re.compile(
    r"(?P<weight>.*\.weight)(?P<suffix>\.(nested_)?(absmax|quant_map)|\.quant_state\.bitsandbytes__nf4|_scale_inv)"
)


class QuantState(NamedTuple):
    """What bitsandbytes' JSON says of one NF4 weight."""

    shape: tuple[int, ...]  # of the matrix, not of its packed bytes
    offset: float | None  # of the scales, if they are quantised too


class Checkpoint:
    """A model's stored weights, by name. Each is checked against the checkpoint's format."""

    def __init__(self, files: ModelFiles) -> None:
        self.shards = Shards(files)
        self.storage = Storage.read(files.config, self.shards.shard_of)
        self.names = [name for name in self.shards.shard_of if not self._owner(name)]
        self._checksums: dict[str, int] = {}  # the CRC-32 of each tensor that has been read

    def shape(self, name: str) -> tuple[int, ...]:
        if self._is_nf4(name):
            return self._quant_state(name).shape
        if name.endswith(MXFP4_CODES):
            return self._mxfp4_shape(name)
        return self.shards.shape(name)

    def read(self, name: str, device: torch.device) -> Tensor | NF4Weight:
        """A dense tensor may still be a view of the file."""
        if self._is_nf4(name):
            return self._read_nf4(name).to(device)
        tensor = self._read_stored(name).to(device)
        if self.storage.kind == "fp8" and tensor.dtype == torch.float8_e4m3fn:
            return self._dequantize_fp8(name, tensor)
        is_dense = tensor.is_floating_point() and tensor.element_size() >= 2
        if not is_dense or name + FP8_SCALES in self.shards:
            raise self.fault(
                name, f"is stored as {tensor.dtype}, which does not fit what config.json says of quantisation"
            )
        return tensor

    def read_mxfp4(self, name: str, expert: int, device: torch.device) -> NF4Weight:
        """One expert's matrix, [outputs, inputs]."""
        _, inputs, outputs = self._mxfp4_shape(name)
        codes = self._read_stored(name)[expert]
        exponents = self._read_stored(_mxfp4_scales(name))[expert]
        if codes.dtype != torch.uint8 or exponents.dtype != torch.uint8:
            raise self.fault(name, "or its scales are not stored as bytes, as MXFP4 is")
        if exponents.max() == 255:  # the format's NaN
            raise self.fault(name, "holds NaN or infinity")
        return NF4Weight(as_nf4_parts(codes.to(device), exponents.to(device)), torch.Size([outputs, inputs]))

    def is_quantized(self, name: str) -> bool:
        return self._is_nf4(name) or name + FP8_SCALES in self.shards

    def checksums(self, names: Collection[str]) -> dict[str, int]:
        """Of these weights' tensors, side tensors included. Only those that have not been read yet are read."""
        keys = [key for key in self.shards.shard_of if (self._owner(key) or key) in names]
        for key in keys:
            if key not in self._checksums:
                self._read_stored(key)
        return {key: self._checksums[key] for key in keys}

    def _read_stored(self, name: str) -> Tensor:
        tensor = self.shards.read(name)
        if name not in self._checksums:
            self._checksums[name] = zlib.crc32(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().data)
        return tensor

    def fault(self, name: str, problem: str) -> UserError:
        """The error to raise for a tensor that is not as it should be."""
        where = self.shards.path(name) if name in self.shards else self.shards.origin
        return UserError(f"{where}: {name} {problem}. Download the model again, or choose another.")

    def _owner(self, name: str) -> str | None:
        """The weight that this is a side tensor of, if it is one."""
        if name.endswith(FP8_INPUT_SCALE):
            return name.removesuffix(FP8_INPUT_SCALE) + ".weight" if self.storage.kind == "fp8" else None
        if name.endswith(MXFP4_SCALES):
            codes = name.removesuffix(MXFP4_SCALES) + MXFP4_CODES
            return codes if codes in self.shards else None
        match = SIDE_TENSOR.fullmatch(name)
        if match is None or match["weight"] not in self.shards:
            return None
        kind = "fp8" if match["suffix"] == FP8_SCALES else "nf4"
        return match["weight"] if self.storage.kind == kind else None

    def _is_nf4(self, name: str) -> bool:
        if self.storage.kind != "nf4":
            return False
        return name + NF4_STATE in self.shards or f"{name}.absmax" in self.shards

    def _mxfp4_shape(self, name: str) -> tuple[int, ...]:
        """As a dense checkpoint has it: [experts, inputs, outputs]."""
        if self.storage.kind != "mxfp4":
            raise self.fault(name, "is in MXFP4, which does not fit what config.json says of quantisation")
        if _mxfp4_scales(name) not in self.shards:
            raise self.fault(_mxfp4_scales(name), "is missing, and its quantised weight means nothing without it")
        shape = self.shards.shape(_mxfp4_scales(name))
        if len(shape) != 3 or self.shards.shape(name) != (*shape, MXFP4_BLOCK // 2):
            raise self.fault(name, f"does not have {MXFP4_BLOCK // 2} bytes for each of its scales")
        experts, outputs, blocks = shape
        return experts, blocks * MXFP4_BLOCK, outputs

    def _read_part(self, name: str) -> Tensor:
        """One of the tensors that make up a quantised weight, copied out of its file."""
        if name not in self.shards:
            raise self.fault(name, "is missing, and its quantised weight means nothing without it")
        return self._read_stored(name).clone()

    def _quant_state(self, name: str) -> QuantState:
        try:
            text = bytes(self._read_part(name + NF4_STATE).tolist())
            state = json.loads(text)
            block = state["blocksize"]
            group = state.get("nested_blocksize", 256)
            shape = tuple(int(size) for size in state["shape"])
            offset = float(state["nested_offset"]) if "nested_offset" in state else None
        except (ValueError, KeyError, TypeError):
            raise self.fault(name + NF4_STATE, "is not the JSON that bitsandbytes writes") from None
        if block != BLOCK or group != 256:
            raise self.fault(name, f"has blocks of {block} in groups of {group}, and minitune reads 64 in 256")
        return QuantState(shape, offset)

    def _read_nf4(self, name: str) -> NF4Weight:
        shape, offset = self._quant_state(name)
        packed = self._read_part(name).flatten().view(torch.uint8)  # for FSDP, some are saved under a float type
        levels = self._read_part(f"{name}.quant_map").float()
        scales = self._read_part(f"{name}.absmax")
        expected = NF4Weight.placeholder(torch.Size(shape)).parts
        if offset is None:
            parts = NF4Parts.with_plain_scales(packed, levels, scales.float())
            expected = expected._replace(group_scales=expected.scale_codes)  # each block is a group of its own
            type_fits = scales.dtype != torch.uint8
        else:
            scale_levels = self._read_part(f"{name}.nested_quant_map").float()
            group_scales = self._read_part(f"{name}.nested_absmax").float()
            parts = NF4Parts(packed, levels, scales, scale_levels, group_scales, torch.tensor([offset]))
            type_fits = scales.dtype == torch.uint8

        # The kernel trusts these sizes, and would read past the end of a part that is too short.
        sizes_fit = [part.shape for part in parts] == [part.shape for part in expected]
        if not (sizes_fit and type_fits):
            raise self.fault(name, f"has 4-bit codes or scales that do not fit its shape, {list(shape)}")
        return NF4Weight(parts, torch.Size(shape))

    def _dequantize_fp8(self, name: str, codes: Tensor) -> Tensor:
        scales = self._read_part(name + FP8_SCALES).to(codes.device).float()
        if not self.storage.fp8_block:
            if scales.numel() != 1:
                raise self.fault(name + FP8_SCALES, "has several scales, and config.json gives no weight_block_size")
            return codes.float() * scales.reshape(())
        block_rows, block_columns = self.storage.fp8_block
        rows, columns = codes.shape
        blocks = (math.ceil(rows / block_rows), math.ceil(columns / block_columns))  # the last ones may be ragged
        if scales.shape != blocks:
            raise self.fault(
                name + FP8_SCALES, f"does not have one scale for each block of {block_rows} x {block_columns}"
            )
        weight = codes.float()
        for row_of_blocks, row_of_scales in zip(weight.split(block_rows), scales, strict=True):
            row_of_blocks *= row_of_scales.repeat_interleave(block_columns)[:columns]
        return weight


def _mxfp4_scales(codes: str) -> str:
    return codes.removesuffix(MXFP4_CODES) + MXFP4_SCALES
