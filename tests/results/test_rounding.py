"""What share of a small change is left in each form that weights are written in."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import minitune
from minitune.weights.rounding import random_stream, stochastic_round
from tests.support.jobs import Job
from tests.support.llama_cpp import needs_llama_cpp
from tests.support.tiny import write_model

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "torch_dtype": "bfloat16"}
RUNS = {
    "lora": ["train.lr=1e-4"],
    "qlora": ["train.lr=1e-4", "model.quantize=nf4"],
    "full": ["train.lr=5e-6", "train.method=full"],
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("bf16"), dtype=torch.bfloat16, **SIZES)


@pytest.fixture(scope="module", params=RUNS)
def run(request, base, tmp_path_factory):
    """A run, and the settings that open its base."""
    job = Job(base, tmp_path_factory.mktemp(request.param))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINITUNE_CACHE", str(job.folder / "cache"))
        job.train("train.steps=2", "data.eval=null", *RUNS[request.param])
    return job.output, [setting for setting in RUNS[request.param] if setting.startswith("model.")]


def matrices(path):
    """The MLPs', end to end. No format reorders those."""
    if path.suffix == ".gguf":
        gguf = pytest.importorskip("gguf")
        tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
        names = [f"blk.{i}.ffn_{part}.weight" for i in range(2) for part in ("gate", "up", "down")]
        return torch.from_numpy(np.concatenate([tensors[name].ravel() for name in names])).double()
    tensors = load_file(path / "model.safetensors")
    names = [f"model.layers.{i}.mlp.{part}_proj.weight" for i in range(2) for part in ("gate", "up", "down")]
    return torch.cat([tensors[name].flatten() for name in names]).double()


def exported(name, overrides, kind, folder):
    number_type, _, is_gguf = kind.partition(".")
    if is_gguf:
        return matrices(minitune.load(name, *overrides).export(folder / kind, type=number_type, check=False))
    return matrices(minitune.load(name, *overrides, f"model.dtype={kind}").export(folder / kind))


def share(found, whole):
    return float(found @ whole / (whole @ whole))


@pytest.mark.parametrize(
    "kind",
    [
        *("bf16", "fp16", "bf16.gguf", "f16.gguf", "q8_0.gguf"),
        *(pytest.param(f"{one}.gguf", marks=[needs_llama_cpp, pytest.mark.slow]) for one in ("q6_k", "q4_k_m")),
    ],
)
def test_an_export_keeps_the_change(run, base, kind, tmp_path):
    folder, of_base = run
    if of_base and "_k" in kind:
        pytest.xfail("llama-quantize rounds a 4-bit base's 16 values unevenly: see docs/gguf.md")
    whole = exported(folder, [], "fp32", tmp_path / "tuned") - exported(base, of_base, "fp32", tmp_path / "base")
    found = exported(folder, [], kind, tmp_path / "tuned") - exported(base, of_base, kind, tmp_path / "base")
    assert 0 < whole.abs().mean() < 3e-5  # a bf16 weight of this size moves in steps of 5e-4
    assert share(found, whole) == pytest.approx(1, abs=0.1)


def test_a_full_fine_tunes_result_keeps_the_change(base, tmp_path):
    job = Job(base, tmp_path)
    job.train("train.steps=2", "data.eval=null", "model.dtype=bf16", *RUNS["full"])
    whole = matrices(job.output / "checkpoints" / "step-000000002") - matrices(base)
    assert share(matrices(job.output / "model") - matrices(base), whole) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["merged", "model.gguf"])
def test_the_same_export_twice_has_the_same_bytes(run, name, tmp_path):
    first, second = (
        minitune.load(run[0], "model.dtype=bf16").export(tmp_path / one / name, check=False) for one in "ab"
    )
    assert [path.read_bytes() for path in (first, *first.glob("*.safetensors")) if path.is_file()] == [
        path.read_bytes() for path in (second, *second.glob("*.safetensors")) if path.is_file()
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1.0003, -0.01234, 255.99])
def test_a_number_becomes_one_of_its_two_neighbours_and_is_right_on_average(dtype, value):
    x = torch.full((200_000,), value)
    rounded = stochastic_round(x, dtype, random_stream("x"))
    low, high = rounded.unique()
    assert low < x[0] < high == low.nextafter(high)
    assert abs(rounded.double().mean() - value) < 0.005 * (high - low).double()
    exact = torch.tensor([0.0, float(low), torch.inf, -torch.inf])
    assert torch.equal(stochastic_round(exact, dtype, random_stream("x")).float(), exact)
    assert stochastic_round(torch.tensor([torch.nan]), dtype, random_stream("x")).isnan()


def test_what_was_not_trained_is_rounded_to_the_nearest(job, tiny, tmp_path):
    job.train("lora.targets=q_proj")
    found = load_file(minitune.load(job.output, "model.dtype=bf16").export(tmp_path / "m") / "model.safetensors")
    stored = load_file(tiny / "model.safetensors")
    moved = {name for name, x in stored.items() if not torch.equal(found[name], x.bfloat16())}
    assert moved == {name for name in stored if "q_proj" in name}
