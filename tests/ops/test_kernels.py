"""RMSNorm, RoPE and SwiGLU against float64, and what every kernel must survive."""

import pytest
import torch

from minitune import rope
from minitune.layers.lora import join_adapters, side_by_side, split_gradients
from minitune.ops import nf4
from minitune.ops.divergence import divergence
from minitune.ops.loss import cross_entropy
from minitune.ops.nf4 import dequantize_into
from minitune.ops.rmsnorm import FusedAddRMSNorm, add_rmsnorm_forward, rmsnorm, rmsnorm_backward, rmsnorm_forward
from minitune.ops.rope import rotate
from minitune.ops.swiglu import swiglu, swiglu_backward, swiglu_forward
from tests.support import (
    DTYPES,
    EACH_FUSED_PATH,
    EACH_KERNEL,
    EACH_PATH,
    FUSED,
    PLAIN,
    distance,
    rounding,
    skip_without,
)
from tests.support.memory import Watch


def exact_rmsnorm(x, weight):
    return x / ((x * x).mean(-1, keepdim=True) + 1e-5).sqrt() * weight


def exact_swiglu(gate, up):
    return gate / (1 + (-gate).exp()) * up


def exact_rope(x, angles):
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)[:, None]
    return torch.cat([turned.real, turned.imag], -1)


def compare(op, exact, inputs, dtype):
    inputs = [x.requires_grad_() for x in inputs]
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    y, expected = op(*inputs), exact(*wide)
    dy = torch.randn_like(y)
    assert y.dtype == dtype and distance(y, expected) < rounding(dtype)
    gradients = torch.autograd.grad(y, inputs, dy), torch.autograd.grad(expected, wide, dy.cpu().double())
    for found, right in zip(*gradients, strict=True):
        assert distance(found, right) < rounding(dtype)


@EACH_PATH
@DTYPES
@pytest.mark.parametrize("shape", [(1, 8), (37, 576), (19, 4544), (700, 50)])
def test_rmsnorm(backend, device, dtype, shape):
    skip_without(dtype, device)
    inputs = [torch.randn(shape).to(device, dtype), torch.randn(shape[1]).to(device)]
    compare(lambda x, w: rmsnorm(x, w, 1e-5, backend), exact_rmsnorm, inputs, dtype)


@EACH_FUSED_PATH
@DTYPES
@pytest.mark.parametrize("shape", [(1, 8), (37, 576)])
@pytest.mark.parametrize("adds", [False, True])
def test_rmsnorm_with_the_residual(backend, device, dtype, shape, adds):
    skip_without(dtype, device)

    def ours(weight, x, update=None):
        return torch.cat(FusedAddRMSNorm.apply(x, update, weight, 1e-5, backend))

    def exact(weight, x, update=0):
        return torch.cat([x + update, exact_rmsnorm(x + update, weight)])

    inputs = [torch.randn(shape).to(device, dtype) for _ in range(1 + adds)]
    compare(ours, exact, [torch.randn(shape[1]).to(device), *inputs], dtype)


@EACH_PATH
def test_rmsnorm_takes_fp16_activations_whose_squares_overflow(backend, device):
    x, weight = (300 + 30 * torch.randn(5, 64)).to(device).half(), torch.ones(64, device=device).half()
    compare(lambda x: rmsnorm(x, weight, 1e-5, backend), lambda x: exact_rmsnorm(x, 1), [x], torch.float16)


@EACH_PATH
@DTYPES
@pytest.mark.parametrize("shape", [(1, 1, 2), (7, 9, 64), (3, 71, 160)])
def test_rope(backend, device, dtype, shape):
    skip_without(dtype, device)
    angles = 50 * torch.randn(shape[0], shape[2] // 2, dtype=torch.float64)
    cos, sin = angles.cos().float().to(device), angles.sin().float().to(device)
    x = torch.randn(shape).to(device, dtype)
    compare(lambda x: rope(x, cos, sin, backend), lambda x: exact_rope(x, angles), [x], dtype)


@EACH_PATH
@DTYPES
@pytest.mark.parametrize("shape", [(1, 5), (37, 1536), (9, 1100)])
def test_swiglu(backend, device, dtype, shape):
    skip_without(dtype, device)
    inputs = [(3 * torch.randn(shape)).to(device, dtype) for _ in range(2)]
    compare(lambda gate, up: swiglu(gate, up, backend), exact_swiglu, inputs, dtype)


@EACH_FUSED_PATH
def test_swiglus_gradients_are_put_side_by_side_with_no_copy(backend, device):
    d_gate, d_up = backend.pick("swiglu", swiglu_backward)(*torch.randn(3, 5, 12, device=device))
    assert side_by_side([d_gate, d_up]).data_ptr() == d_gate.data_ptr()
    for parts in ([d_gate, d_up], [d_up, d_gate], [d_gate, d_gate], [d_gate[:, :5], d_up], [d_gate, d_up.clone()]):
        assert torch.equal(side_by_side(parts), torch.cat(parts, dim=1))


@EACH_FUSED_PATH
def test_a_gradient_that_is_still_in_use_is_not_overwritten(backend, device):
    """An addition hands the same gradient tensor to both of its inputs."""
    weight, angles = torch.randn(8), torch.randn(6, 4)
    on_device = weight.to(device), angles.cos().to(device), angles.sin().to(device)

    def ours(a, b):
        turned = rope(a[:, None], *on_device[1:], backend)[:, 0]
        return rmsnorm(a, on_device[0], 1e-5, backend) + swiglu(a, b, backend) + turned + b

    def exact(a, b):
        return exact_rmsnorm(a, weight) + exact_swiglu(a, b) + exact_rope(a[:, None], angles.double())[:, 0] + b

    compare(ours, exact, [torch.randn(6, 8).to(device) for _ in range(2)], torch.float32)


def test_the_fallbacks_keep_only_their_inputs_for_backward():
    x, weight, angles = torch.randn(64, 512).half().requires_grad_(), torch.ones(512), torch.zeros(64, 256)
    with Watch() as watch:
        outputs = [rmsnorm(x, weight, 1e-5, FUSED), swiglu(x, x, FUSED), rope(x[:, None], angles, angles, FUSED)]
    assert watch.live == sum(y.nbytes for y in outputs)


# Every kernel, as (its file, its PyTorch fallback, its arguments given a maker of random tensors).
def calls(new, n=6):
    return {
        "rmsnorm_forward": ("rmsnorm", rmsnorm_forward, (new(n, 16), new(16), 1e-5)),
        "rmsnorm_backward": ("rmsnorm", rmsnorm_backward, (new(n, 16), new(n, 16), new(16), 1e-5, True)),
        "add_rmsnorm_forward": ("rmsnorm", add_rmsnorm_forward, (new(n, 16), new(n, 16), new(16), 1e-5)),
        "with_residual": ("rmsnorm", rmsnorm_backward, (new(n, 16), new(n, 16), new(16), 1e-5, True, new(n, 16))),
        "rotate": ("rope", rotate, (new(n, 2, 8), new(n, 4), new(n, 4), 1)),
        "swiglu_forward": ("swiglu", swiglu_forward, (new(n, 16), new(n, 16))),
        "swiglu_backward": ("swiglu", swiglu_backward, (new(n, 16), new(n, 16), new(n, 16))),
        "cross_entropy": ("cross_entropy", cross_entropy, (new(n, 16), (new(n).abs() * 3).long(), new(n))),
        "divergence": ("divergence", divergence, (new(n, 16), new(n, 16), new(n), "jsd")),
    }


LAYOUTS = {
    "every other column": lambda *shape: torch.randn(*shape[:-1], 2 * shape[-1])[..., ::2],
    "transposed": lambda *shape: torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]),
    "a slice of wider rows": lambda *shape: torch.randn(*shape[:-1], shape[-1] + 7)[..., 3:-4],
}


def results(function, arguments):
    found = function(*arguments)
    return found if isinstance(found, tuple) else (found,)


def copies(arguments):
    return [x.clone().contiguous() if isinstance(x, torch.Tensor) else x for x in arguments]


@EACH_KERNEL
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", calls(torch.randn))
def test_kernels_do_not_assume_dense_memory(backend, device, name, layout):
    with torch.device(device):
        kernel, twin, arguments = calls(LAYOUTS[layout])[name]
    expected = results(twin, copies(arguments))
    for found, right in zip(results(backend.pick(kernel, twin), arguments), expected, strict=True):
        assert distance(found, right) < 2e-6


@EACH_FUSED_PATH
@DTYPES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_joined_adapters_compute_what_each_does_alone(backend, device, dtype, layout):
    skip_without(dtype, device)
    with torch.device(device):
        all_a = [LAYOUTS[layout](rank, 300) for rank in (5, 1, 16)]
        all_b = [LAYOUTS[layout](outputs, len(a)) for outputs, a in zip((70, 200, 3), all_a, strict=True)]
    scales = (2, 0.3, 1.0)
    a, b = backend.pick("lora", join_adapters)(all_a, all_b, scales, dtype)
    expected = torch.cat([s * b.double() @ a.double() for a, b, s in zip(all_a, all_b, scales, strict=True)])
    assert a.dtype == b.dtype == dtype and distance(b.double() @ a.double(), expected) < rounding(dtype)


@EACH_FUSED_PATH
def test_a_gradient_is_added_or_written_over_whatever_was_there(backend, device):
    with torch.device(device):
        d_a, d_b = torch.randn(5 + 1, 300), torch.randn(5 + 1, 70 + 3)
        targets = [
            torch.randn(5, 300),
            torch.full((1, 300), torch.nan),
            torch.full((70, 5), torch.nan),
            torch.randn(3, 1),
        ]
    expected = [targets[0] + d_a[:5], d_a[5:], 0.3 * d_b[:5, :70].T, targets[3] + 2 * d_b[5:, 70:].T]
    backend.pick("lora", split_gradients)(d_a, d_b, targets, (0.3, 2), (True, False, False, True))
    assert all(distance(found, right) < 2e-6 for found, right in zip(targets, expected, strict=True))


@EACH_FUSED_PATH
def test_several_nf4_matrices_at_once_are_each_exact_whatever_their_parts_strides(backend, device):
    weights = [nf4.NF4Weight.quantize(torch.randn(rows, 25, device=device)) for rows in (7, 300, 1)]
    spaced = [nf4.NF4Weight(nf4.NF4Parts._make(x.repeat_interleave(2)[::2] for x in w.parts), w.shape) for w in weights]
    expected = torch.cat([weight.dequantize(torch.float32, PLAIN) for weight in weights])
    assert torch.equal(nf4.dequantize_together(spaced, torch.float32, backend), expected)


@pytest.fixture
def only_the_last_program(device, monkeypatch):
    """The interpreter would need hours for 2^31 elements, and an untouched `torch.empty` takes no memory."""
    if device == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 22 * 2**30:
            pytest.skip("needs 22 GiB of free memory on the card")
        return
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    launch, set_index = GridExecutor.__call__, InterpreterBuilder.set_grid_idx

    def launch_last(self, *args, **options):
        last, self.grid = self.grid[0] - 1, (1, *self.grid[1:])

        def shifted(builder, x, y, z):
            set_index(builder, x, y, z)
            builder.grid_idx = (last, y, z)

        monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", shifted)
        return launch(self, *args, **options)

    monkeypatch.setattr(GridExecutor, "__call__", launch_last)


@EACH_KERNEL
@pytest.mark.parametrize("name", calls(torch.randn))
def test_the_last_row_is_right_past_2_to_the_31(backend, device, name, only_the_last_program):
    width = 4096
    rows = 2**31 // width + 8

    def huge(*shape):
        x = torch.empty(rows, *shape, dtype=torch.float16, device=device)
        x[-8:] = torch.randn(8, *shape)
        return x

    weight, table = torch.randn(width, device=device), torch.randn(rows, 4, device=device)
    arguments = {
        "rmsnorm_forward": lambda: (huge(width), weight, 1e-5),
        "rmsnorm_backward": lambda: (huge(width), huge(width), weight, 1e-5, False),
        "add_rmsnorm_forward": lambda: (huge(width), huge(width), weight, 1e-5),
        "with_residual": lambda: (huge(width), huge(width), weight, 1e-5, False, huge(width)),
        "rotate": lambda: (huge(width // 8, 8), table, table.flip(1), 1),
        "swiglu_forward": lambda: (huge(width), huge(width)),
        "swiglu_backward": lambda: (huge(width), huge(width), huge(width)),
        "cross_entropy": lambda: (huge(width), torch.full((rows,), width - 1, device=device), table[:, 0]),
        "divergence": lambda: (huge(width), huge(width), table[:, 0], "jsd"),
    }[name]()
    kernel, twin, _ = calls(torch.randn)[name]
    last = [x[-1:] if isinstance(x, torch.Tensor) and len(x) == rows else x for x in arguments]
    expected = results(twin, copies(last))
    for found, right in zip(results(backend.pick(kernel, twin), arguments), expected, strict=True):
        assert right is None or distance(found[-1:], right) < rounding(torch.float16)


@EACH_KERNEL
def test_the_last_nf4_block_is_right_past_2_to_the_31(backend, device, only_the_last_program):
    tail = nf4.quantize(torch.randn(256, 64, device=device))  # one whole group of scales
    groups = 2**32 // (256 * 64) + 1  # so that the packed bytes pass 2^31 too

    def huge(part):
        x = part.new_empty(groups * len(part))
        x[-len(part) :] = part
        return x

    parts = tail._replace(**{name: huge(getattr(tail, name)) for name in ("packed", "scale_codes", "group_scales")})
    out, expected = (torch.empty(n * 256 * 64, dtype=torch.float16, device=device) for n in (groups, 1))
    backend.pick("nf4", dequantize_into)([parts], [len(out)], out)
    dequantize_into([tail], [len(expected)], expected)
    assert torch.equal(out[-2048:], expected[-2048:])
