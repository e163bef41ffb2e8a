import copy
import io

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from minitune import project
from minitune.ops import nf4
from minitune.ops.nf4 import NF4Weight
from tests.support import DTYPES, EACH_FUSED_PATH, FUSED, distance, reference, skip_without
from tests.support.tiny import LLAMA_8B, load_model, write_model

SHAPES = [(64, 64), (100, 333), (3, 43), (576, 1536), (1100, 2000)]


def assert_same_as_bitsandbytes(weight):
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=True)
    parts = nf4.quantize(weight)
    assert torch.equal(parts.packed, packed.flatten())
    assert torch.equal(parts.levels, state.code) and torch.equal(parts.scale_levels, state.state2.code)
    assert torch.equal(parts.offset[0], state.offset) and torch.equal(parts.group_scales, state.state2.absmax)
    # We take the nearest 8-bit code for a scale. bitsandbytes' look-up table now and then misses it.
    scales = F.pad(weight.float().flatten(), (0, -weight.numel() % 64)).view(-1, 64).abs().amax(1)
    wanted = (scales - parts.offset) / parts.group_scales.repeat_interleave(256)[: len(scales)]
    ours, theirs = ((parts.scale_levels[codes.long()] - wanted).abs() for codes in (parts.scale_codes, state.absmax))
    assert (ours <= theirs + 1e-7).all()
    return parts.scale_codes != state.absmax


@DTYPES
@pytest.mark.parametrize("shape", SHAPES)
def test_codes_equal_bitsandbytes(shape, dtype):
    differing = assert_same_as_bitsandbytes((0.02 * torch.randn(shape)).to(dtype))
    assert differing.sum() <= max(1, 0.005 * len(differing))


@pytest.mark.slow
def test_codes_equal_bitsandbytes_on_a_real_model(smol):
    weights = [weight for name, weight in load_file(smol / "model.safetensors").items() if "proj" in name]
    assert len(weights) == 210
    assert torch.cat([assert_same_as_bitsandbytes(weight) for weight in weights]).float().mean() <= 0.005


# bitsandbytes compiles a program to read an odd number of weights.
@pytest.mark.parametrize("shape", [*SHAPES[:2], pytest.param(SHAPES[2], marks=pytest.mark.slow), *SHAPES[3:]])
def test_bitsandbytes_reads_our_bytes_as_we_do(shape):
    weight = NF4Weight.quantize(torch.randn(shape))
    assert torch.equal(weight.dequantize(torch.float32, FUSED), reference.bitsandbytes_dequantize(weight))


@EACH_FUSED_PATH
@DTYPES
@pytest.mark.parametrize("shape", SHAPES[:3])
def test_dequantising_follows_the_definition_bit_for_bit(backend, device, dtype, shape):
    skip_without(dtype, device)
    weight = NF4Weight.quantize(torch.randn(shape))
    parts, at = weight.parts, torch.arange(weight.shape.numel())
    codes = torch.where(at % 2 == 0, parts.packed[at // 2] // 16, parts.packed[at // 2] % 16).long()
    scales = parts.scale_levels[parts.scale_codes[at // 64].long()] * parts.group_scales[at // 16384] + parts.offset
    expected = (parts.levels[codes] * scales).view(shape).to(dtype)
    assert torch.equal(weight.to(device).dequantize(dtype, backend).cpu(), expected)


@pytest.mark.parametrize("dense", [torch.zeros(4, 64), torch.ones(4, 64), torch.eye(2).repeat_interleave(64, 1)])
def test_blocks_of_zeros_or_equal_scales_stay_finite(dense):
    torch.testing.assert_close(NF4Weight.quantize(dense).dequantize(torch.float32, FUSED), dense, atol=0.01, rtol=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_placeholder_has_the_real_sizes(shape):
    real, placeholder = NF4Weight.quantize(torch.randn(shape)), NF4Weight.placeholder(torch.Size(shape))
    assert [(x.shape, x.dtype) for x in placeholder.parts] == [(x.shape, x.dtype) for x in real.parts]


def through_a_state_dict(linear):
    fresh = copy.deepcopy(linear).to("meta").to_empty(device="cpu")
    buffer = io.BytesIO()
    torch.save(linear.state_dict(), buffer)
    buffer.seek(0)
    fresh.load_state_dict(torch.load(buffer, weights_only=True))
    return fresh


def test_packed_weight(tmp_path):
    """The packed-weight failure: a copy of a 4-bit layer multiplied 2158x4096 by its 1x8388608 bytes."""
    small = {"num_hidden_layers": 1, "intermediate_size": 64, "vocab_size": 330}
    model = load_model(write_model(tmp_path, LLAMA_8B, torch.bfloat16, **small), method="qlora", targets=["v_proj"])
    linear, x = model.linears()["model.layers.0.self_attn.q_proj"], torch.randn(2158, 4096)
    assert linear.weight.parts.packed.shape == (8388608,) and linear.weight.shape == (4096, 4096)
    with pytest.raises(TypeError):
        x @ linear.weight

    expected = x[:8] @ reference.bitsandbytes_dequantize(linear.weight).T
    assert distance(project(x, [linear])[0][:8], expected) < 2e-6
    replicas = [
        copy.deepcopy(linear),
        copy.deepcopy(linear).to(torch.bfloat16),
        copy.deepcopy(linear).half().to("cpu").float(),
        through_a_state_dict(linear),
    ]
    for replica in replicas:
        assert all(torch.equal(a, b) for a, b in zip(replica.weight.parts, linear.weight.parts, strict=True))
        assert distance(project(x[:8], [replica])[0], expected) < 2e-6
