import pytest
import torch

from minitune import UserError, project
from tests.support import FUSED, PLAIN, assert_all_close
from tests.support.memory import Watch
from tests.support.tiny import all_logits, load_model, loss_and_gradients, random_examples, write_model


@pytest.mark.parametrize("method", ["lora", "qlora"])
@pytest.mark.parametrize(
    "lora",
    [
        {"dropout": 0.3},
        {"dropout": 0.3, "targets": ["k_proj", "up_proj"], "also_train": ["q_proj", "norm"]},
        {"targets": ["layers.1.mlp.down_proj"]},
    ],
    ids=["all", "mixed", "last-layer"],
)
def test_the_hand_written_backward_equals_autograd(method, lora, tmp_path):
    folder, results = write_model(tmp_path, attention_bias=True, mlp_bias=True), []
    for backend in (FUSED, PLAIN):
        model = load_model(folder, backend, method=method, **lora)
        torch.manual_seed(5)
        results.append(loss_and_gradients(model, random_examples()))
    assert_all_close(*results, 1e-5)


def test_dropout_is_unbiased_and_only_in_training(tiny):
    linear = load_model(tiny, method="lora", dropout=0.25).linears()["model.layers.0.mlp.up_proj"]
    x = torch.randn(1, 48).expand(20_000, 48)
    noisy, calm = (project(x, [linear.train(mode)])[0] - x @ linear.weight.T for mode in (True, False))
    assert noisy.std(0).min() > 0.01 and calm.std(0).max() < 1e-6
    torch.testing.assert_close(noisy.mean(0), calm[0], atol=0.01, rtol=0)


def test_backward_keeps_no_dense_weight(tiny):
    linears = list(load_model(tiny, method="qlora").linears().values())[:3]
    x = torch.randn(2, 48, requires_grad=True)
    with Watch() as watch:
        outputs = project(x, linears)
    a_b_and_low = 3 * 4 * (48 + sum(linear.outputs for linear in linears) + len(x)) * 4  # three of rank 4, in fp32
    assert watch.live == sum(y.nbytes for y in outputs) + a_b_and_low


def test_on_the_plain_path_hooks_see_every_layer(tiny):
    model, seen = load_model(tiny, PLAIN, method="qlora"), set()
    for name, linear in model.linears().items():
        linear.register_forward_hook(lambda *_, name=name: seen.add(name))
        linear.lora.register_forward_hook(lambda *_, name=name: seen.add(f"{name}.lora"))
    all_logits(model, random_examples())
    assert len(seen) == 2 * 2 * 7


def test_adapters_can_be_switched_off(tiny):
    tuned, examples = load_model(tiny, method="lora"), random_examples()
    base, before = all_logits(load_model(tiny), examples), all_logits(tuned, examples)
    with tuned.adapters_off():
        assert torch.equal(all_logits(tuned, examples), base)
    assert torch.equal(all_logits(tuned, examples), before) and not torch.allclose(before, base, atol=0.01)
    with pytest.raises(UserError, match="base model is no longer here"):
        load_model(tiny, method="lora", also_train=["norm"]).adapters_off().__enter__()
