"""Experts by grouped matmuls, against the loop and the references. And their kernel, against float64."""

import copy
import shutil
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import accumulate
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import minitune
from minitune import MLP, Linear, LoRA, Objective, RoutedExperts
from minitune.checks import selftest
from minitune.checks.choose import checked_backend
from minitune.checks.fast_paths import choose_backend
from minitune.config.reader import read_config
from minitune.data.packing import Packing, collate, pack
from minitune.distributed.launch import on_every_rank
from minitune.hardware import Hardware
from minitune.io.hub import ModelFiles
from minitune.layers import grouped_linear
from minitune.layers.flat_nf4 import FlatNF4
from minitune.layers.grouped_linear import Groups
from minitune.layers.stacks import stack_of
from minitune.models.adapt import AdapterSize
from minitune.models.families import read_spec
from minitune.ops import nf4
from minitune.ops.backend import GROUPED
from minitune.ops.mxfp4 import as_nf4_parts
from minitune.ops.nf4 import NF4Weight
from minitune.run.fork import Fork
from minitune.run.loop import run_rank
from minitune.weights.save import save_adapter
from tests import support
from tests.support import (
    DTYPES,
    EACH_KERNEL,
    FUSED,
    PLAIN,
    TRITON,
    Grouping,
    assert_all_close,
    distance,
    float64,
    newer,
    reference,
    rounding,
    slow_but,
)
from tests.support.checkpoints import edit, edit_config
from tests.support.families import IN_FLOAT64, VARIANTS, without_choices
from tests.support.memory import Watch
from tests.support.steps import Recorder, step_on_meta, trainer_of
from tests.support.tiny import (
    all_logits,
    load_model,
    loss_and_gradients,
    meta_model,
    random_examples,
    write_config,
    write_model,
)

FAST = support.GROUPING
SHORT = (3, 2, 2)  # so few tokens that some of the 12 experts get none


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("experts"), VARIANTS["v3, balanced"])


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def grouped_results(model, examples, **how):
    assert any(experts.is_grouped for experts in layers_of(model))
    with patch.object(RoutedExperts, "_run_in_turn", None):
        return loss_and_gradients(model, examples, **how)


@pytest.mark.parametrize(
    ("variant", "method", "backend"),
    [
        ("v2-lite", "full", FAST),
        ("v3", "qlora", FAST),
        ("v2, balanced", "qlora", FAST),
        pytest.param("v2-lite", "qlora", TRITON, marks=[pytest.mark.interpreter, pytest.mark.slow]),
    ],
)
def test_logits_loss_and_every_gradient_equal_the_references(variant, method, backend, tmp_path):
    ours, examples = load_model(write_model(tmp_path, VARIANTS[variant]), backend, method=method), random_examples()
    logits, expected = (float64 if variant in IN_FLOAT64 else reference).run(ours, tmp_path, examples)
    assert distance(all_logits(ours, examples), logits) < 1e-5
    assert_all_close(grouped_results(ours, examples), expected, 3e-5)


@pytest.mark.parametrize(
    ("method", "lora"),
    [
        ("full", {}),
        ("lora", {"rank": 8, "alpha": 8}),
        ("qlora", {"rank": 1}),
        ("qlora", {"targets": ["up_proj"]}),
        ("lora", {"targets": ["o_proj", "gate_proj"], "also_train": ["down_proj"]}),
    ],
    ids=str,
)
@pytest.mark.parametrize("stacked", [False, True], ids=["apart", "stacked"])
def test_micro_batches_with_idle_experts_add_up_as_on_the_plain_path(base, method, lora, stacked):
    examples = random_examples(SHORT)
    expected = loss_and_gradients(load_model(base, PLAIN, method=method, **lora), examples)
    assert any(not gradient.any() for name, gradient in expected.items() if ".experts." in name)
    model = load_model(base, FAST, method=method, stacked=stacked, **lora)
    model.recomputed = len(model.blocks) * (method == "qlora")
    assert len(pack(examples, Packing(1))) > 1
    assert_all_close(grouped_results(model, examples, how=Packing(1)), expected, 3e-5)


@pytest.mark.slow
@EACH_KERNEL
def test_bf16_with_a_rank_below_the_kernels_tile(backend, device, tmp_path):
    support.skip_without(torch.bfloat16, device)
    write_model(tmp_path, without_choices(VARIANTS["v3"]))
    ours, looped = (load_model(tmp_path, way, device, torch.bfloat16, "qlora", True) for way in (backend, FUSED))
    assert_all_close(grouped_results(ours, random_examples()), loss_and_gradients(looped, random_examples()), 0.05)


def test_a_dummy_batch_gives_zero_gradients(base):
    model = load_model(base, FAST, method="qlora")
    Objective().batch_loss(model, collate({}, Packing()), 1, 1)[0].backward()
    assert not any(p.grad is None or p.grad.any() for p in model.parameters() if p.requires_grad)


def test_dropout_is_applied_and_backward_uses_the_same_mask(base, monkeypatch):
    """The two forms draw their masks in another order, so here a mask depends on the values alone."""
    examples = random_examples()
    without = loss_and_gradients(load_model(base, PLAIN, method="lora"), examples)
    monkeypatch.setattr("minitune.layers.lora.LoRA.keep_mask", lambda lora, x: x > -0.5 if lora.dropout else None)
    settings = {"method": "lora", "dropout": 0.25}
    expected = loss_and_gradients(load_model(base, PLAIN, **settings), examples)
    assert distance(expected["loss"], without["loss"]) > 1e-4
    assert_all_close(grouped_results(load_model(base, FAST, **settings), examples), expected, 3e-5)


def test_autograd_grad_gets_the_gradients_and_leaves_dot_grad_alone(base):
    model, (batch,) = load_model(base, FAST, method="lora"), pack(random_examples(), Packing())
    trained = [p for p in model.parameters() if p.requires_grad]
    Objective().batch_loss(model, batch, 1, 1)[0].backward()
    before = [p.grad.clone() for p in trained]
    again = torch.autograd.grad(Objective().batch_loss(model, batch, 1, 1)[0], trained)
    assert all(map(torch.equal, again, before)) and all(map(torch.equal, [p.grad for p in trained], before))


def test_adapters_off_and_a_replaced_weight_are_seen(base):
    examples = random_examples()
    found, expected = (load_model(base, backend, method="lora") for backend in (FAST, PLAIN))
    for model in (found, expected):
        linear = layers_of(model)[0][5].up_proj
        linear.weight = torch.nn.Parameter(2 * linear.weight, requires_grad=False)
    with found.adapters_off(), expected.adapters_off():
        assert distance(all_logits(found, examples), all_logits(expected, examples)) < 1e-5


EXPERT = "model.layers.1.mlp.experts.{}.up_proj"
IRREGULAR = {
    "dora": {"dora": True},
    "one expert": {"targets": ["experts.3.down_proj"]},
    "one trained in full": {"targets": ["o_proj"], "also_train": ["experts.3"]},
    "ranks differ": {"sizes": {EXPERT.format(i): AdapterSize(4 + (i == 7), 4 + (i == 7)) for i in range(12)}},
    "alphas differ": {"sizes": {EXPERT.format(i): AdapterSize(4, 4 + (i == 7)) for i in range(12)}},
}


@pytest.mark.parametrize("case", IRREGULAR)
def test_experts_that_differ_take_the_loop(base, case):
    model, examples = load_model(base, FAST, method="qlora", **IRREGULAR[case]), random_examples()
    assert not any(experts.grouped_projections() for experts in layers_of(model))
    expected = loss_and_gradients(load_model(base, PLAIN, method="qlora", **IRREGULAR[case]), examples)
    assert_all_close(loss_and_gradients(model, examples), expected, 3e-5)


class Doubled(MLP):
    def forward(self, x):
        return 2 * super().forward(x)


def subclass_them_all(experts):
    for expert in experts:
        expert.__class__ = Doubled


def replace_an_expert(experts):
    experts[0] = torch.nn.Tanh()


def replace_a_projection(experts):
    experts[0].down_proj = torch.nn.Sequential(experts[0].down_proj)
    experts[0].forward = lambda x: experts[0].down_proj(experts[0].up_proj(x))


def hook_an_expert(experts):
    experts[3].register_forward_hook(lambda _, __, y: 2 * y)


def hook_a_gradient(experts):
    experts[3].up_proj.lora.B.register_hook(lambda gradient: 2 * gradient)


def halve_after_each_pass(experts):
    def halve(parameter):
        parameter.grad /= 2

    experts[3].up_proj.lora.B.register_post_accumulate_grad_hook(halve)


def freeze_an_adapter_that_has_a_gradient(experts):
    matrix = experts[3].up_proj.lora.A.requires_grad_(False)
    matrix.grad = torch.ones_like(matrix)


def switch_an_adapter_off(experts):
    experts[3].up_proj.lora.requires_grad_(False).enabled = False


def share_an_adapter(experts):
    experts[3].up_proj.lora = experts[4].up_proj.lora


def swap_two(experts):
    experts[3], experts[4] = experts[4], experts[3]


@pytest.mark.parametrize(
    "change",
    [
        subclass_them_all,
        replace_an_expert,
        replace_a_projection,
        hook_an_expert,
        hook_a_gradient,
        halve_after_each_pass,
        freeze_an_adapter_that_has_a_gradient,
        switch_an_adapter_off,
        share_an_adapter,
        swap_two,
    ],
)
def test_what_a_fork_does_to_the_experts_has_its_usual_effect(base, change):
    results = []
    for backend in (FAST, PLAIN):
        (experts,) = layers_of(load_model(base, backend, method="lora"))
        change(experts)
        torch.manual_seed(0)
        for _ in range(2):
            x = torch.randn(24, 48, requires_grad=True)
            y = experts(x, torch.arange(48).view(24, 2) % 12, torch.rand(24, 2))
            y.sin().sum().backward()
        results.append({name: p.grad for name, p in experts.named_parameters() if p.grad is not None})
        results[-1] |= {"y": y, "dx": x.grad}
    assert_all_close(*results, 1e-5)


@pytest.mark.parametrize("backend", [FAST, FUSED], ids=["grouped", "loop"])
def test_a_layer_that_two_blocks_share_equals_two_copies_of_it(backend, tmp_path):
    write_model(tmp_path, VARIANTS["v3, balanced"], first_k_dense_replace=0)
    shared, copied = (load_model(tmp_path, way, method="qlora") for way in (backend, PLAIN))
    shared.blocks[1].mlp = shared.blocks[0].mlp
    copied.blocks[1].mlp = copy.deepcopy(copied.blocks[0].mlp)
    shared.recomputed = 2
    found, expected = (loss_and_gradients(model, random_examples(), how=Packing(32)) for model in (shared, copied))
    for name in [name for name in expected if name.startswith("model.layers.1.mlp.")]:
        expected[name.replace("layers.1", "layers.0")] += expected.pop(name)
    assert_all_close(found, expected, 3e-5)


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_frozen_weights_are_stacked_once_as_they_load(base, method):
    (experts,) = layers_of(load_model(base, FAST, method=method))
    assert len(experts.grouped_projections()) == 3
    for linears, _, _, _ in experts.grouped_projections():
        tensors = [linear.weight.words if method == "qlora" else linear.weight for linear in linears]
        assert {x.untyped_storage().nbytes() for x in tensors} == {sum(x.nbytes for x in tensors)}
    with torch.no_grad(), Watch() as watch:
        stack_of([linear.weight for linear in linears], len(experts))
    assert watch.peak == 0


def stored_as(form, matrix):
    """The matrix as a layer keeps it, and what that stands for."""
    if form == "dense":
        return matrix, matrix
    if form == "mxfp4":
        codes = torch.randint(256, (len(matrix), matrix.shape[1] // 32, 17), dtype=torch.uint8)
        weight = NF4Weight(as_nf4_parts(codes[..., :16], 122 + codes[..., 16] % 6), matrix.shape)
    else:
        weight = NF4Weight.quantize(matrix)
    if form == "plain scales":
        parts = nf4.NF4Parts.with_plain_scales(weight.packed, weight.levels, nf4.block_scales(weight.parts))
        weight = NF4Weight(parts, matrix.shape)
    return FlatNF4.of(weight), weight.dequantize(torch.float32, PLAIN)


@EACH_KERNEL
@DTYPES
@pytest.mark.parametrize(
    ("form", "sizes", "outputs", "inputs"),
    [
        ("dense", (0, 70, 1, 0, 64), 3, 50),
        ("dense", (290, 0), 130, 136),
        ("nf4", (0, 0, 5), 130, 192),
        pytest.param("nf4", (129, 150), 130, 144, marks=pytest.mark.slow),
        ("plain scales", (3, 2), 7, 48),
        ("mxfp4", (2, 65), 40, 96),
        ("dense", (0,) * 299 + (2,), 16, 16),
    ],
)
def test_the_kernels_against_float64(backend, device, dtype, form, sizes, outputs, inputs):
    support.skip_without(dtype, device)
    stored, dense = zip(
        *(stored_as(form, (1 + i) * torch.randn(outputs, inputs)) for i in range(len(sizes))), strict=True
    )
    stored = [matrix.to(device) for matrix in stored]
    owners = torch.repeat_interleave(torch.tensor(sizes))
    matrices = torch.stack(dense).to(dtype).double()[owners]
    x, dy = (torch.randn(len(owners), width + 3).to(device, dtype)[:, 3:] for width in (inputs, outputs))
    groups = Groups(torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device), owners, backend)
    wide_x, wide_dy = x.cpu().double(), dy.cpu().double()

    y = groups.matmul(x, stored, outputs, transposed=True, scale=0.25)
    assert distance(y, 0.25 * torch.einsum("ti,toi->to", wide_x, matrices)) < rounding(dtype)
    dx = groups.matmul(dy, stored, inputs, transposed=False, to=x.clone())
    assert distance(dx, wide_x + torch.einsum("to,toi->ti", wide_dy, matrices)) < rounding(dtype)
    (gradients,) = groups.gradients([torch.cat(dense).to(device)], dy, x, scale=3)
    expected = [3 * own.T @ rows for own, rows in zip(wide_dy.split(sizes), wide_x.split(sizes), strict=True)]
    assert distance(gradients, torch.cat(expected)) < 1e-5


@EACH_KERNEL
def test_an_expert_past_2_to_the_31_weights_is_found(backend, device):
    stack = torch.empty(2**11 + 1, 2**10, 2**10, dtype=torch.float16, device=device)
    stack[-1].normal_()
    x, bounds = torch.randn(1, 2**10).to(stack), (torch.arange(len(stack) + 1) == len(stack)).to(device, torch.int32)
    y = Groups(bounds, None, backend).matmul(x, [stack.flatten(0, 1)], 2**10, transposed=True)
    assert distance(y, x.double() @ stack[-1].double().T) < rounding(torch.float16)


def test_a_step_never_waits_and_its_ops_do_not_grow_with_the_experts(tmp_path, monkeypatch):
    """On the meta device, which has no values to wait for, over several micro-batches and examples."""
    monkeypatch.setattr("minitune.layers.experts.group_sizes", None)
    for kernel in ("grouped_matmul", "grouped_outer"):
        monkeypatch.setattr(grouped_linear, kernel, lambda *arguments: None)
    counts = []
    for routed, lengths in ((12, (30, 30)), (24, (5,) * 6)):
        config = write_config(tmp_path / str(routed), VARIANTS["v3, balanced"] | {"n_routed_experts": routed})
        model = meta_model(config, FAST, torch.bfloat16, "qlora", dropout=0.1)
        step_on_meta(model, random_examples(), 48, evaluate=True)

        mlp, (batch,) = model.blocks[1].mlp, pack(random_examples(lengths), Packing(512, False, False))
        x = torch.empty(len(batch.tokens), 48, dtype=torch.bfloat16, device="meta", requires_grad=True)
        with Watch() as watch:
            chosen, weights, balance_loss = mlp.gate(x, batch.to(x.device))
            (mlp.experts(x, chosen, weights).sum() + balance_loss).backward()
        counts.append(Counter({op: n for op, n in watch.ops.items() if op != "aten::zero_"}))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("hardware", "dtype", "expected"),
    [
        (support.H100, torch.bfloat16, True),
        (support.RTX4090, torch.float16, True),
        (support.A100, torch.float32, True),
        (support.T4, torch.float16, False),
        (Hardware("cpu", "CPU", 2**34, bf16=True), torch.bfloat16, False),
    ],
)
def test_the_path_is_chosen_from_sm80_on(hardware, dtype, expected):
    assert (GROUPED in choose_backend("auto", hardware, dtype, 128).fast) == expected


def on_an_h100(folder):
    config = read_config(None, ["model.name=m", "data.train=t", "output=o"])
    return checked_backend(config, support.H100, None, torch.bfloat16, read_spec(folder / "config.json"))


def test_an_edited_mlp_runs_and_a_model_without_experts_is_left_alone(base, tiny, monkeypatch, capsys):
    assert GROUPED in on_an_h100(base).fast and GROUPED not in on_an_h100(tiny).fast
    assert capsys.readouterr().err == ""

    def clamped(self, x):
        return self.down_proj(torch.nn.SiLU()(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    monkeypatch.setattr(MLP.forward, "__code__", clamped.__code__)  # as an edit in the file does
    monkeypatch.setitem(MLP.forward.__globals__, "torch", torch)
    assert GROUPED not in on_an_h100(base).fast and "code of mlp has been edited" in capsys.readouterr().err


@pytest.mark.parametrize("method", [(Linear, "forward"), (LoRA, "forward"), (NF4Weight, "dequantize")])
def test_an_edited_layer_takes_the_loop(base, method, monkeypatch):
    model = meta_model(base / "config.json", FAST, method="qlora")
    assert all(experts.is_grouped for experts in layers_of(model))
    monkeypatch.setattr(*method, lambda *arguments: None)
    assert not any(experts.is_grouped for experts in layers_of(model))


@pytest.mark.parametrize("name", ["5", "5.up_proj", "5.up_proj.lora"])
def test_a_hook_in_one_expert_takes_its_layer_to_the_loop(base, name):
    first, second = (layers_of(meta_model(base / "config.json", FAST, method="qlora"))[0] for _ in range(2))
    first.get_submodule(name).register_forward_hook(print)
    assert not first.is_grouped and second.is_grouped


@pytest.mark.interpreter
def test_the_self_test_catches_a_wrong_matmul(monkeypatch):
    def rounds_the_bounds(x, out, stack, bounds, *rest):
        grouped_linear.grouped_matmul(x, out, stack, bounds // 8 * 8, *rest)

    monkeypatch.setattr("minitune.kernels.grouped_experts.grouped_matmul", rounds_the_bounds)
    assert "differs from" in selftest.check(GROUPED, selftest.Widths(), torch.device("cpu"), torch.bfloat16).problem


def run_with_grouped_experts(config, ranks, restart=True):
    """A whole run, on a CPU that is given the path."""
    with patch("minitune.weights.source.checked_backend", return_value=FAST), patch.object(Grouping, "calls", 0):
        run_rank(config, restart, Fork(), ranks)
        assert Grouping.calls


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_a_run_goes_between_stacked_adapters_and_the_loop_with_the_same_names_on_disk(base, job, optimizer):
    """DPO swaps the starting adapters in."""
    settings = f"model.name={base}", f"train.optimizer={optimizer}", "train.objective=dpo", "data.response=null"
    settings += "data.chosen={answer}", "data.rejected={question}", "train.lr=0.001"
    expected = job.train(*settings)
    one_step = partial(job.exit_code, *settings, "train.max_time=0.000001s")
    stacking = partial(patch, "minitune.weights.source.checked_backend", return_value=FAST)

    def stored_shapes():
        newest = max(job.output.glob("checkpoints/step-*"))
        return {key: x.shape for path in newest.glob("*.safetensors") for key, x in load_file(path).items()}

    with stacking():
        assert one_step("--restart") == 0
    shapes = stored_shapes()
    assert one_step() == 0 and stored_shapes() == shapes
    with stacking():
        assert job.exit_code(*settings) == 0
    assert_all_close(job.saved(), expected, 2e-3)


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5-moe", "gemma-4-moe", "gpt-oss"])
def test_stacking_changes_nothing_in_a_saved_adapter(name, tmp_path):
    files, saved = ModelFiles(str(newer.write(tmp_path / "base", newer.VARIANTS[name]))), []
    for stacked in (False, True):
        folder = tmp_path / str(stacked)
        folder.mkdir()
        save_adapter(load_model(files.folder, FAST, method="lora", stacked=stacked), files, folder)
        saved.append((load_file(folder / "adapter_model.safetensors"), (folder / "adapter_config.json").read_text()))
    assert_all_close(saved[0][0], saved[1][0], 0)
    assert saved[0][1] == saved[1][1]


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("optimizer", slow_but(["adamw8bit"], ["adamw", "adamw8bit"]))
def test_sharded_stacks_resume_from_the_loops_checkpoint_and_the_other_way(job, optimizer):
    """Of 11 experts, one has rows on each rank."""
    folder = write_model(job.folder / "odd", VARIANTS["v2-lite"], n_routed_experts=11)
    settings = f"model.name={folder}", f"train.optimizer={optimizer}", "model.quantize=nf4", "train.lr=0.001"
    settings += "train.objective=dpo", "data.response=null", "data.chosen={answer}", "data.rejected={question}"
    expected = job.train(*settings)
    one_step = "train.max_time=0.000001s"
    assert job.exit_code(*settings, one_step, "--restart") == 0
    config = read_config(job.config, [*settings, one_step, "train.devices=2", "train.shard=all"])
    on_every_rank(config.train, partial(run_with_grouped_experts, config, restart=False))
    assert job.exit_code(*settings) == 0
    assert_all_close(job.saved(), expected, 2e-3)


def test_a_sharded_stack_refuses_load_state_dict(base, job):
    with patch("minitune.weights.source.checked_backend", return_value=FAST):
        trainer = minitune.Trainer(job.config, f"model.name={base}", "train.shard=all")
    with closing(trainer), pytest.raises(minitune.UserError, match="stacked and sharded"):
        trainer.model.load_state_dict(trainer.model.state_dict())


def test_a_trainer_stacks_adapters_unless_it_is_given_an_optimizer(base):
    apart, stacked = (trainer_of(load_model(base, FAST, method="qlora"), make=make) for make in (Recorder, None))
    assert len(apart.optimizer.parameters) - len(stacked.optimizer.parameters) == 2 * 3 * (12 - 1)
    assert_all_close(stacked.model.state_dict(), apart.model.state_dict(), 0)

    doubled = {name: 2 * x if ".lora." in name else x for name, x in apart.model.state_dict().items()}
    stacked.model.load_state_dict(doubled)
    assert_all_close(stacked.model.state_dict(), doubled, 0)


@pytest.mark.parametrize("change", [hook_an_expert, swap_two, replace_a_projection])
def test_stacked_adapters_still_learn_when_a_fork_brings_the_loop_back(base, change):
    found, expected = (load_model(base, way, method="lora", stacked=True) for way in (FAST, PLAIN))
    outputs = []
    for model in (found, expected):
        (experts,) = layers_of(model)
        matrix = partial(getattr, experts[0].up_proj.lora)
        rows = list(experts)
        change(experts)
        torch.manual_seed(0)
        y = experts(torch.randn(24, 48), torch.arange(48).view(24, 2) % 12, torch.rand(24, 2))
        y.sin().sum().backward()
        gradient = matrix("all_A").grad if model is found else torch.cat([one.up_proj.lora.A.grad for one in rows])
        outputs.append({"y": y, "dA": gradient})
    assert_all_close(*outputs, 1e-5)


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    "settings",
    slow_but(
        ["model.quantize=nf4 train.shard=all train.recompute=all"],
        [
            "model.quantize=nf4 train.shard=all train.recompute=all",
            "model.quantize=nf4 train.shard=none train.offload=activations",
            "model.quantize=nf4 train.offload=all train.samples=1",
            "train.method=lora train.shard=all",
            "train.method=full train.shard=all",
            "train.method=full train.shard=none",
        ],
    ),
)
def test_two_ranks_agree_with_the_plain_path_on_one(base, job, settings):
    """The last step has 2 examples, and each rank routes to its own few of the 12 experts."""
    method, *layout = settings.split()
    common = f"model.name={base}", method, "train.optimizer=sgd", "train.lr=0.1", "train.max_grad_norm=null"

    def outcome():
        return job.saved() | {key: torch.tensor(job.metrics(key)) for key in ("loss", "balance_loss", "grad_norm")}

    job.train(*common, "train.kernels=plain")
    expected = outcome()
    config = read_config(job.config, [*common, *layout, "train.devices=2", "train.micro_tokens=80"])
    on_every_rank(config.train, partial(run_with_grouped_experts, config))
    assert_all_close(outcome(), expected, 2e-5)


@pytest.mark.parametrize("double", [True, False], ids=["quantised scales", "plain scales"])
def test_experts_that_bitsandbytes_stored_are_stacked_as_they_are(base, double, tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    folder = shutil.copytree(base, tmp_path / "stored")

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name], state = functional.quantize_4bit(tensors[name], quant_type="nf4", compress_statistics=double)
            tensors |= {f"{name}.{key}": part.clone() for key, part in state.as_dict(packed=True).items()}

    edit(folder, quantize)
    edit_config(folder, quantization_config={"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})
    expected = loss_and_gradients(load_model(folder, PLAIN, method="qlora"), random_examples())
    assert_all_close(grouped_results(load_model(folder, FAST, method="qlora"), random_examples()), expected, 3e-5)
