import json

import pytest
import torch

from minitune import Backend, UserError
from minitune.data.packing import Packing, Tree, collate, pack
from minitune.io.hub import ModelFiles
from minitune.models.families import read_spec
from minitune.ops.backend import FLASH
from minitune.training.objective import next_token_loss
from minitune.weights.save import save_adapter
from tests.support import EACH_FUSED_PATH, FUSED, PLAIN, TRITON, assert_all_close, distance, reference
from tests.support.flash import flash_on_cpu
from tests.support.tiny import (
    LLAMA,
    LLAMA3_ROPE,
    all_logits,
    load_model,
    loss_and_gradients,
    random_examples,
    write_config,
    write_model,
)

VARIANTS = {
    "grouped": {},
    "llama-1": {"num_key_value_heads": None, "rms_norm_eps": 1e-6},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide heads": {"head_dim": 20},
    "theta": {"rope_theta": 50},
    "theta under rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 50}},
    "linear, as type": {"rope_scaling": {"type": "linear", "factor": 4}},
    "linear, as rope_type": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_theta": 300.0},
    "llama3": {"rope_scaling": {"rope_type": "llama3"} | LLAMA3_ROPE, "head_dim": 32},
    "llama3 under rope_parameters": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 300.0} | LLAMA3_ROPE},
}
CPU_PATHS = [
    pytest.param(PLAIN, id="plain"),
    pytest.param(FUSED, id="twins"),
    pytest.param(TRITON, id="triton", marks=pytest.mark.interpreter),
]


def assert_matches_transformers(folder, backend):
    ours, theirs, examples = load_model(folder, backend), reference.load(folder), random_examples()
    assert distance(all_logits(ours, examples), reference.all_logits(theirs, examples)) < 1e-5
    assert_all_close(loss_and_gradients(ours, examples), reference.loss_and_gradients(theirs, examples), 2e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_loss_and_every_gradient_match_transformers(variant, tmp_path):
    assert_matches_transformers(write_model(tmp_path, **VARIANTS[variant]), FUSED)


@pytest.mark.slow
@pytest.mark.parametrize("backend", CPU_PATHS[::2])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_on_every_path(variant, backend, tmp_path):
    assert_matches_transformers(write_model(tmp_path, **VARIANTS[variant]), backend)


@pytest.mark.parametrize("backend", CPU_PATHS)
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_adapter_gradients_match_peft(method, backend, tiny, tmp_path):
    ours, examples = load_model(tiny, backend, method=method, also_train=["lm_head", "model.norm"]), random_examples()
    save_adapter(ours, ModelFiles(str(tiny)), tmp_path)
    theirs = reference.with_adapter(reference.base_of(ours, tiny), tmp_path)
    assert_all_close(loss_and_gradients(ours, examples), reference.loss_and_gradients(theirs, examples), 2e-5)


@pytest.mark.interpreter
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 0.01), (torch.bfloat16, 0.08)], ids=["fp16", "bf16"])
def test_the_whole_gpu_path_in_16_bits_is_close_to_transformers(dtype, limit, tmp_path):
    folder, examples = write_model(tmp_path, dtype=torch.bfloat16), random_examples()
    with flash_on_cpu():
        found = loss_and_gradients(
            load_model(folder, Backend(TRITON.fast | {FLASH}), dtype=dtype), examples, scale=1024
        )
    assert_all_close(found, reference.loss_and_gradients(reference.load(folder), examples), limit)


@pytest.mark.slow
def test_smollm2s_logits_match_transformers(smol):
    examples = random_examples((70, 3, 31), vocab=49152)
    found, expected = all_logits(load_model(smol), examples), reference.all_logits(reference.load(smol), examples)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_packed_examples_do_not_see_each_other(tiny):
    model, (a, b, c) = load_model(tiny), random_examples((30, 17, 9))

    def losses_of_b(group):
        batch = collate({i: Tree(example, Packing()) for i, example in group.items()}, Packing())
        losses = model.token_losses(model.hidden_states(model.embed(batch.tokens), batch), batch.targets)
        return losses[batch.owners == 1]

    alone = losses_of_b({1: b})
    assert distance(losses_of_b({0: a, 1: b}), alone) < 1e-6 and distance(losses_of_b({2: c, 1: b}), alone) < 1e-6


def test_supervised_rows_may_repeat(tiny):
    model, (batch,) = load_model(tiny), pack(random_examples(), Packing(512))
    twice = type(batch)(
        **vars(batch) | {name: getattr(batch, name).repeat(2) for name in ("logits_indices", "targets", "owners")}
    )
    once, doubled = (
        torch.autograd.grad(next_token_loss(model, b)[0], model.embedding.weight)[0] for b in (batch, twice)
    )
    assert distance(doubled, 2 * once) < 2e-6


@EACH_FUSED_PATH
@pytest.mark.parametrize("method", ["qlora", "full"])
def test_a_dummy_batch_reaches_every_parameter_with_zeros(backend, device, method, tiny):
    model = load_model(tiny, backend, device, method=method)
    loss, _ = next_token_loss(model, collate({}, Packing()).to(torch.device(device)))
    loss.backward()
    assert loss == 0 and not any(p.grad is None or p.grad.any() for p in model.parameters() if p.requires_grad)


def test_positions_256_and_257_differ_in_a_bf16_model(tiny):
    model = load_model(tiny, dtype=torch.bfloat16).to(torch.bfloat16)
    cos, _ = model.spec.rotary.tables(torch.tensor([256, 257]))
    torch.testing.assert_close(cos[:, 0], torch.tensor([256.0, 257.0]).cos())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, "model_type is gpt2"),
        ({"architectures": ["LlamaForTokenClassification"]}, "architectures"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling: type is "dynamic"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, 'rope_type is "longrope"'),
        ({"rope_scaling": {"factor": 2}}, "type is missing"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": "48"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"vocab_size": None}, "vocab_size is missing"),
    ],
    ids=lambda value: json.dumps(value) if isinstance(value, dict) else "",
)
def test_what_is_not_implemented_is_refused_by_name(change, words, tmp_path):
    with pytest.raises(UserError, match=f"config.json: .*{words}"):
        read_spec(write_config(tmp_path, LLAMA | change))
