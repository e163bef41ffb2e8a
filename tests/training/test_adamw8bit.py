import pytest
import torch

from minitune.training import adamw8bit
from minitune.training.adamw8bit import AdamW8bit
from tests.support import distance


def moved(optimizer_class, gradients, decay=0.0):
    weight = torch.nn.Parameter(torch.ones_like(gradients[0]))
    optimizer = optimizer_class([{"params": [weight], "lr": 1e-3, "weight_decay": decay}])
    for weight.grad in gradients:
        optimizer.step()
    return weight.detach() - 1, optimizer.state[weight]


@pytest.mark.parametrize("shape", [(7, 600), (40, 3), (50,)])
def test_it_follows_adamw_over_gradients_of_many_sizes(shape, monkeypatch):
    monkeypatch.setattr(adamw8bit, "CHUNK", 2000)
    sizes, drift = torch.randn(shape).exp(), torch.randn(shape)
    gradients = [sizes * (drift + 2 * torch.randn(shape)) for _ in range(300)]
    found, expected = (moved(kind, gradients, 0.1)[0] for kind in (AdamW8bit, torch.optim.AdamW))
    assert distance(found, expected) < (1e-5 if len(shape) == 1 else 0.05)


def test_a_second_moment_that_changes_slowly_is_not_frozen():
    """Beside a large gradient that holds the block's scale, the others fall to a tenth."""
    gradients = [torch.tensor([[10.0] + [1.0 if step < 1000 else 0.1] * 255]) for step in range(3000)]
    found, expected = (moved(kind, gradients)[0] for kind in (AdamW8bit, torch.optim.AdamW))
    assert distance(found, expected) < 0.03


def test_zero_and_tiny_gradients_take_no_wild_step_and_the_state_is_2_bytes_a_weight():
    gradients = torch.randn(50, 4, 512) * torch.logspace(0, -12, 512)
    gradients[:, 0] = 0
    change, state = moved(AdamW8bit, list(gradients))
    assert not change[0].any() and change.abs().max() < 50 * 1e-3
    assert sum(x.nbytes for x in state.values()) < 2.04 * change.numel()
