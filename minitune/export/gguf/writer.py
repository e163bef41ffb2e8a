"""A GGUF file: its settings, a list of its tensors, and then each tensor's bytes, made only when its turn comes."""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from minitune.errors import UserError
from minitune.export.gguf.architectures.base import Settings
from minitune.export.gguf.q8_0 import q8_0
from minitune.export.gguf.tensors import LazyTensor
from minitune.io.progress import ProgressBar
from minitune.weights.rounding import Weights

# The types that we write ourselves: that of a matrix, and what the file as a whole is called.
TYPES = {
    "f32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),  # each 32 numbers are 32 bytes and one fp16 scale
}
# Near ties decide a router's choice, and the others have no other form.
ALWAYS_F32 = ("ffn_gate_inp", "ssm_conv1d", "v.patch_embd", "v.position_embd")
FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
CHUNK_ROWS = 1024
LARGEST = {Type.F16: 65504, Type.Q8_0: 65504 * 127}


def write_gguf(path: Path, architecture: str, settings: Settings, tensors: list[LazyTensor], file_type: str) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(TYPES[file_type][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in settings.items():
        is_count = type(value) is int  # llama.cpp insists that those are unsigned
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    for tensor in tensors:
        kind = type_of(tensor, file_type)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), _n_bytes(tensor, kind), kind)

    with closing(writer), ProgressBar(f"writing {file_type}", len(tensors), unit="tensor") as bar:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(_bytes_of(tensor, type_of(tensor, file_type)))
            bar.update()


def size_of(tensors: list[LazyTensor], file_type: str) -> int:
    return sum(_n_bytes(tensor, type_of(tensor, file_type)) for tensor in tensors)


def type_of(tensor: LazyTensor, file_type: str) -> Type:
    if len(tensor.part_shape) == 1 or any(name in tensor.name for name in ALWAYS_F32):
        return Type.F32
    kind, _ = TYPES[file_type]
    block, _ = gguf.GGML_QUANT_SIZES[kind]
    return kind if tensor.shape[-1] % block == 0 else Type.F16  # a block cannot span two rows


def _n_bytes(tensor: LazyTensor, kind: Type) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))


def _bytes_of(tensor: LazyTensor, kind: Type) -> NDArray[np.uint8]:
    """Only one expert is in fp32 at a time, and only a few of its rows are being rounded."""
    result = np.empty(_n_bytes(tensor, kind), dtype=np.uint8)
    end = 0
    for read in tensor.parts:
        for rows in _in_chunks(read()):
            if rows.tuned.abs().max() > LARGEST.get(kind, torch.inf):
                raise UserError(f"{tensor.name} has a number too large for {kind.name}. Pass --type bf16.")
            name = f"{tensor.name}@{end}"
            if kind == Type.Q8_0:
                rounded = q8_0(rows, name).ravel()
            else:
                rounded = rows.rounded(FLOATS[kind], name).flatten().view(torch.uint8).numpy()
            result[end : end + len(rounded)] = rounded
            end += len(rounded)
    return result


def _in_chunks(weights: Weights) -> Iterator[Weights]:
    tuned, base = weights
    for start in range(0, tuned.numel() // tuned.shape[-1], CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        chunk = torch.atleast_2d(tuned).flatten(0, -2)[rows].contiguous()
        if base is tuned:
            yield Weights(chunk, chunk)
        else:
            yield Weights(chunk, None if base is None else torch.atleast_2d(base).flatten(0, -2)[rows].contiguous())
