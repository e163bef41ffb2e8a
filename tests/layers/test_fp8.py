"""FP8 against float64 maths on the same rounded operands."""

import pytest
import torch

from minitune import Linear, UserError, project
from minitune.checks.choose import check_device
from minitune.config.reader import read_config
from minitune.ops import fp8
from tests.support import A100, DTYPES, EACH_KERNEL, FUSED, H100, PLAIN, RTX4090, assert_all_close, distance
from tests.support.families import VARIANTS
from tests.support.tiny import load_model, loss_and_gradients, random_examples, write_model

WIDTHS = [(32, 48), (17, 5), (1, 33)]


def skip_without_fp8(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")


def layer(inputs, outputs, device, backend=FUSED):
    linear = Linear(inputs, outputs, True, backend)
    linear.fp8 = True
    for parameter in linear.parameters():
        torch.nn.init.normal_(parameter)
    return linear.to(device)


def both_ways(linear, x, dy):
    (y,) = project(x.requires_grad_(), [linear])
    return dict(zip(("y", "dx", "dW"), (y, *torch.autograd.grad(y, [x, linear.weight], dy)), strict=True))


def rounded(x, dtype):
    x, largest = x.detach().cpu(), torch.finfo(dtype).max
    scale = x.abs().max() / largest
    return (x * (1 / scale)).clamp(-largest, largest).to(dtype).double() * scale


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("inputs", "outputs"), WIDTHS)
def test_any_token_count_and_any_width(inputs, outputs, device):
    skip_without_fp8(device)
    for tokens in range(1, 34):
        linear = layer(inputs, outputs, device)
        x, dy = torch.randn(tokens, inputs, device=device), 1e-5 * torch.randn(tokens, outputs, device=device)
        x8, w8, dy8 = rounded(x, fp8.VALUES), rounded(linear.weight, fp8.VALUES), rounded(dy, fp8.GRADIENTS)
        expected = {"y": x8 @ w8.T + linear.bias.cpu(), "dx": dy8 @ w8, "dW": dy8.T @ x8}
        # A GPU's FP8 units keep fewer bits of a sum than fp32 has.
        assert_all_close(both_ways(linear, x, dy), expected, 1e-5 if device == "cpu" else 2e-3)


@pytest.mark.parametrize(("inputs", "outputs"), WIDTHS)
def test_the_meta_device_which_has_cudas_rules_accepts_them_too(inputs, outputs):
    for tokens in range(34):
        x, dy = (torch.empty(tokens, width, device="meta", dtype=torch.bfloat16) for width in (inputs, outputs))
        shapes = [tuple(y.shape) for y in both_ways(layer(inputs, outputs, "meta"), x, dy).values()]
        assert shapes == [(tokens, outputs), (tokens, inputs), (outputs, inputs)]
    codes, one = torch.empty(32, 17, device="meta", dtype=fp8.VALUES), torch.ones((), device="meta")
    with pytest.raises(RuntimeError, match="divisible by 16"):
        torch._scaled_mm(codes, codes.T, one, one, out_dtype=torch.bfloat16)


def test_zeros_give_finite_results():
    x, linear = torch.randn(17, 32), layer(32, 32, "cpu", PLAIN)
    x[3] = 0
    found = both_ways(linear, x, torch.zeros(17, 32))
    assert torch.equal(found["y"][3], linear.bias) and not found["dx"].any() and not found["dW"].any()
    assert 0.01 < distance(found["y"], linear(x)) < 0.06
    assert both_ways(linear, torch.zeros(17, 32), torch.zeros(17, 32))["y"].isfinite().all()


@EACH_KERNEL
@DTYPES
@pytest.mark.parametrize("codes", [fp8.VALUES, fp8.GRADIENTS], ids=["e4m3", "e5m2"])
def test_the_kernel_equals_its_fallback(backend, device, dtype, codes):
    skip_without_fp8(device)
    x, scale = torch.randn(70, 131, device=device).to(dtype), torch.tensor(2 / torch.finfo(codes).max, device=device)
    scale = scale.log2().round().exp2()  # some values are past the largest code
    for view in (x, x.T, x[:, ::2], x[:1], x[:, :1], x[:0]):
        found, expected = (fp8.cast(view, codes, way, scale).codes.float() for way in (backend, FUSED))
        assert torch.equal(found, expected)


@EACH_KERNEL
def test_offsets_past_2_to_the_31(backend, device):
    skip_without_fp8(device)
    x = torch.empty(2**31 + 2**20, dtype=torch.float16, device=device).as_strided((3, 16), (2**30, 1))
    x.copy_(torch.randn(3, 16))
    for view in (x, x.T):
        found, expected = (fp8.cast(view, fp8.VALUES, way, x.new_ones(()).float()).codes for way in (backend, FUSED))
        assert torch.equal(found.float(), expected.float())


def test_layers_that_share_an_input_and_have_adapters(tiny):
    attention = load_model(tiny, method="qlora").blocks[0].self_attn
    linears, x = [attention.q_proj, attention.k_proj], torch.randn(19, 48, requires_grad=True)
    for linear in linears:
        linear.fp8 = True
    dys, expected = [torch.randn(19, linear.outputs) for linear in linears], {"dx": 0}
    for i, (linear, dy) in enumerate(zip(linears, dys, strict=True)):
        w8, adapter = rounded(linear.matrix(torch.float32), fp8.VALUES), linear.lora(x)
        dx, expected[f"dA{i}"] = torch.autograd.grad(adapter, [x, linear.lora.A], dy)
        expected[f"y{i}"] = rounded(x, fp8.VALUES) @ w8.T + adapter
        expected["dx"] += rounded(dy, fp8.GRADIENTS) @ w8 + dx
    ys = project(x, linears)
    gradients = torch.autograd.grad(ys, [x, *(linear.lora.A for linear in linears)], dys)
    assert_all_close(dict(zip(("y0", "y1", "dx", "dA0", "dA1"), (*ys, *gradients), strict=True)), expected, 1e-5)


@pytest.mark.parametrize(("variant", "method"), [("qwen3", "full"), ("falcon-rw", "qlora"), ("v2-lite", "full")])
def test_a_model_stays_near_its_loss_and_recomputes_exactly(variant, method, tmp_path):
    model = load_model(write_model(tmp_path, VARIANTS[variant]), method=method)
    expected = loss_and_gradients(model, random_examples())
    for linear in model.linears().values():
        linear.fp8 = True
    found = loss_and_gradients(model, random_examples())
    assert 0 < distance(found["loss"], expected["loss"]) < 0.05
    model.recomputed = len(model.blocks)
    assert_all_close(loss_and_gradients(model, random_examples()), found, 1e-6)


def test_a_gpu_without_fp8_is_refused(job, capsys):
    config = read_config(job.config, ["model.fp8=true"])
    with pytest.raises(UserError, match=r"A100 has no FP8 units for it. Set model.fp8=false"):
        check_device(config, A100)
    for card in (RTX4090, H100):
        check_device(config, card)
    job.train("model.fp8=true")
    assert capsys.readouterr().err.count("a CPU has no FP8 units") == 1
