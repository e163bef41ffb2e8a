"""Drawing a token, against transformers' distributions."""

import math

import pytest
import torch

from minitune.sampling.draw import Sampling, _top_p_cut, draw, random_streams
from tests.sampling.test_sampler import Launches
from tests.support import reference
from tests.support.sampling import sampler_of, write
from tests.support.tiny import load_model

transformers = pytest.importorskip("transformers")
DRAWS = 6000
SETTINGS = [
    {"temperature": 0.5},
    {"temperature": 1.3, "top_k": 9},
    {"temperature": 0.9, "top_p": 0.7},
    {"temperature": 0.7, "top_k": 12, "top_p": 0.8},
]


def their_probabilities(logits, temperature, top_k=None, top_p=None):
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p)] if top_p else []
    return transformers.LogitsProcessorList(warpers)(None, logits.double()).softmax(dim=1)


def assert_drawn_from(tokens, expected):
    """Pearson's test, with the rare tokens pooled."""
    counts, expected = torch.tensor(tokens).bincount(minlength=len(expected)).double(), len(tokens) * expected
    assert not counts[expected == 0].any() and counts[expected > 15].all()
    is_common = expected >= 5
    counts, expected = (torch.cat([x[is_common], x[~is_common].sum()[None]]) for x in (counts, expected))
    cells = int((expected > 0).sum())
    assert cells > 3 and ((counts - expected) ** 2 / expected).nansum() < cells + 4 * math.sqrt(2 * cells)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_frequencies_match_the_probabilities(settings):
    logits = 1.5 * torch.randn(1, 700)
    streams = list(random_streams([[1]] * DRAWS, seed=3))
    tokens, log_probabilities = draw(logits.expand(DRAWS, -1), Sampling(**settings), streams)
    assert_drawn_from(tokens, their_probabilities(logits, **settings)[0])
    expected = their_probabilities(logits, settings["temperature"])[0, tokens].log()
    assert log_probabilities == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_models_samples_match_its_probabilities_in_transformers(tiny):
    prompt, settings = list(range(5, 25)), SETTINGS[-1]
    answers, _ = write(sampler_of(load_model(tiny), most_slots=1024), [prompt] * 3000, 1, **settings)
    logits = reference.load(tiny)(torch.tensor([prompt])).logits[:, -1].detach()
    assert_drawn_from([token for (token,) in answers], their_probabilities(logits, **settings)[0])


@pytest.mark.parametrize("top_p", [1e-9, 0.1, 0.5, 0.9, 0.99])
@pytest.mark.parametrize("spread", [0.01, 2, 30])
def test_top_p_keeps_the_tokens_that_a_sort_would(top_p, spread):
    logits = spread * torch.randn(16, 1000)
    probabilities = logits.softmax(dim=1)
    assert torch.equal(
        probabilities >= _top_p_cut(probabilities, top_p), their_probabilities(logits, 1.0, None, top_p) > 0
    )


@pytest.mark.parametrize("settings", [{"temperature": 1e-300}, {"temperature": 1e300, "top_k": 1}], ids=str)
def test_extreme_settings_take_the_likeliest_token(settings):
    logits = torch.randn(4, 300)
    tokens, log_probabilities = draw(logits, Sampling(**settings), list(random_streams([[1]] * 4, 0)))
    assert tokens == logits.argmax(dim=1).tolist() and all(map(math.isfinite, log_probabilities))


@pytest.mark.parametrize("settings", [{}, *SETTINGS], ids=str)
def test_it_sorts_nothing_and_waits_only_for_its_result(settings):
    """The meta device has no values, so it raises at the first wait. That must be the `tolist` of the result."""
    with Launches() as launches, pytest.raises(NotImplementedError, match="meta") as raised:
        draw(torch.empty(3, 1000, device="meta"), Sampling(**settings), list(random_streams([[1]] * 3, 0)))
    assert any("tolist" in str(entry.statement) and "both" in str(entry.statement) for entry in raised.traceback)
    assert not [op for op in launches.counts if "sort" in str(op)]
