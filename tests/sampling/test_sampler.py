"""The sampler against transformers, which sees each whole text anew, and what it computes and stores on the way."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from minitune import Backend, Block
from minitune.layers.dora import DoRA
from minitune.ops.attention import attention
from minitune.ops.backend import CACHED, CASCADE, GROUPED, ONEDNN
from minitune.sampling import cuda_graph
from minitune.sampling import sampler as sampler_file
from minitune.sampling.kv_cache import KVCache
from minitune.sampling.passes import Running, decode_inputs, decode_pass
from minitune.sampling.prefixes import longest_shared, path_to
from tests.support import (
    DTYPES,
    EACH_KERNEL,
    FUSED,
    PLAIN,
    TRITON,
    distance,
    families,
    newer,
    reference,
    rounding,
    skip_without,
    slow_but,
)
from tests.support.memory import Watch
from tests.support.sampling import graphs_on_cpu, sampler_of, write
from tests.support.tiny import LLAMA, all_logits, load_model, random_examples, write_model

ON_A_CPU = Backend(frozenset([CASCADE, ONEDNN]))
OLDER = ["llama with yarn", *(name for name in families.ONE_OF_EACH if name in families.IN_TRANSFORMERS)]
FAMILIES = [*OLDER, *newer.ONE_OF_EACH]


def tokens(n, seed):
    return np.random.default_rng(seed).integers(0, 300, n).tolist()


SYSTEM, DOCUMENT = tokens(20, 0), tokens(18, 1)
PROMPTS = [
    SYSTEM + DOCUMENT + tokens(3, 2),
    tokens(1, 3),
    SYSTEM + tokens(9, 4),
    SYSTEM + DOCUMENT + tokens(5, 5),
    tokens(70, 6),
    SYSTEM + tokens(9, 4),
    SYSTEM,
    tokens(2, 7),
]


def written_to(folder, name):
    """The folder, and what loads it in transformers."""
    if name in families.VARIANTS:
        return write_model(folder, families.VARIANTS[name]), reference.load
    return newer.write(folder, newer.VARIANTS[name]), newer.load


@torch.no_grad()
def one_at_a_time(theirs, prompt, n):
    ids, log_probabilities = list(prompt), []
    for _ in range(n):
        scores = theirs(torch.tensor([ids])).logits[0, -1].log_softmax(dim=0)
        ids.append(int(scores.argmax()))
        log_probabilities.append(scores.max().item())
    return ids[len(prompt) :], log_probabilities


def assert_alike(found, expected, limit=2e-5):
    assert found[0] == expected[0]
    for ours, theirs in zip(found[1], expected[1], strict=True):
        assert ours == pytest.approx(theirs, abs=limit)


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_answers_are_transformers_alone_and_in_any_batch(name, tmp_path):
    """Some stop early, so others take their slots. The first grows past LongRoPE's original length."""
    folder, load = written_to(tmp_path, name)
    theirs = load(folder)
    whole = [one_at_a_time(theirs, prompt, 7) for prompt in PROMPTS]
    stops = [whole[1][0][2], whole[2][0][0]]
    ends = [next((i + 1 for i, token in enumerate(ids) if token in stops), 7) for ids, _ in whole]
    expected = [[part[:end] for part, end in zip(parts, ends, strict=True)] for parts in zip(*whole, strict=True)]

    for backend, limits in ((ON_A_CPU, {}), (ON_A_CPU, {"most_slots": 3, "prefill_tokens": 11}), (PLAIN, {})):
        sampler = sampler_of(load_model(folder, backend), **limits)
        assert_alike(write(sampler, PROMPTS, 7, stops), expected)
    for i in (0, 1):
        assert_alike(write(sampler, [PROMPTS[i]], 7, stops), [part[i : i + 1] for part in expected])


@pytest.mark.parametrize("name", ["falcon-rw", "deepseek-moe, balanced"])
def test_the_families_that_transformers_cannot_check_give_what_a_training_pass_does(name, tmp_path):
    model = load_model(write_model(tmp_path, families.VARIANTS[name]), ON_A_CPU)
    answers, log_probabilities = write(sampler_of(model, most_slots=3), PROMPTS, temperature=0.8)
    for prompt, answer, found in zip(PROMPTS, answers, log_probabilities, strict=True):
        (example,) = random_examples([len(prompt + answer)])
        example.tokens[:] = prompt + answer
        scores = (all_logits(model, [example])[len(prompt) - 1 :] / 0.8).log_softmax(dim=1)
        assert found == pytest.approx(scores[range(len(answer)), answer].tolist(), abs=2e-5)


KERNEL_CASES = ["mistral", "falcon-rw", "v2-lite", "qwen3.5", "gemma-4-e", "gpt-oss"]


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.interpreter)]
)
@pytest.mark.parametrize("name", slow_but(["falcon-rw"], KERNEL_CASES))
def test_the_kernels_and_on_a_gpu_the_graph_give_what_the_reference_code_does(name, device, tmp_path, capsys):
    folder, _ = written_to(tmp_path, name)
    backend = TRITON if device == "cuda" else Backend(frozenset([CACHED, "delta_rule"]))
    sampler = sampler_of(load_model(folder, backend, device), most_slots=2)
    assert_alike(write(sampler, PROMPTS[:3], 3), write(sampler_of(load_model(folder, PLAIN)), PROMPTS[:3], 3), 1e-4)
    assert "failed its check" not in capsys.readouterr().err


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "name", slow_but(["qwen3.5"], ["qwen3.5", "phi-4-mini", "gemma-4-e", "gpt-oss", "ministral-3"])
)
def test_a_replayed_graph_gives_what_ordinary_steps_do(name, tmp_path):
    """One slot is handed on, and is then idle while a sequence in the other still reads the prefix that it read."""
    folder, _ = written_to(tmp_path, name)
    prompts = [SYSTEM + [i] * i for i in (1, 2, 3)]
    plain = sampler_of(load_model(folder, PLAIN, method="qlora"))
    stops = [write(plain, prompts, 1)[0][0][0]]
    with graphs_on_cpu() as recordings:
        model = load_model(folder, Backend(frozenset([CACHED, GROUPED])), method="qlora")
        sampler = sampler_of(model, most_slots=2)
        assert sampler.uses_graph
        assert_alike(write(sampler, prompts, 3, stops), write(plain, prompts, 3, stops), 1e-4)
    assert len(recordings) == 2  # the check's, and then one for all the steps


FORKS = {
    "reads a length on the host": (
        lambda x, context: x * max(context.segments.key_lengths),
        "differs from eager decoding",
    ),
    "waits for the device": (lambda x, context: x * (1 + 0 * x.sum().item()), "not permitted"),
}


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize("fork", FORKS)
def test_a_graph_that_fails_its_check_falls_back(fork, tiny, capsys):
    change, words = FORKS[fork]
    model = load_model(tiny, Backend(frozenset([CACHED])))
    forward = type(model.blocks[1]).forward
    model.blocks[1].__class__ = type("Fork", (Block,), {"forward": lambda b, x, c: forward(b, change(x, c), c)})
    expected = write(sampler_of(model), [[5, 6]], 3)
    with graphs_on_cpu():
        assert write(sampler_of(model), [[5, 6]], 3) == expected
    assert words in capsys.readouterr().err


class Passes:
    """Stands between a sampler and its model, and notes each pass."""

    def __init__(self, model):
        self.model, self.prefilled, self.decoded, self.caches = model, [], [], []

    def __call__(self, batch, view):
        logits = self.model.next_logits(batch, view)
        if view.cache.spare_row > 1:  # not the one token that shows the sizes
            (self.decoded if view.is_decoding else self.prefilled).append(len(batch.tokens))
            stored = [*view.cache.keys_and_values.values(), *view.cache.states.values()]
            self.caches.append({tensor.data_ptr(): tensor.nbytes for tensor in stored})
        return logits


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_what_is_shared_is_computed_and_stored_once_in_a_cache_that_never_moves(name, tmp_path):
    passes = Passes(load_model(written_to(tmp_path, name)[0], ON_A_CPU))
    sampler = sampler_of(passes.model, next_logits=passes, most_slots=6)
    prompts = [tokens(200, 0) + [i] * 31 for i in range(3) for _ in range(4)]
    answers, _ = write(sampler, prompts, 10, temperature=1.0)
    assert len(set(map(tuple, answers))) == 12
    assert sum(passes.prefilled) == 200 + 3 * 30 and passes.decoded == [6] * 20
    assert all(cache == passes.caches[0] for cache in passes.caches)
    row_bytes, state_bytes = sampler._sizes
    assert sum(passes.caches[0].values()) == (200 + 3 * 30 + 6 * 10 + 1) * row_bytes + (6 + 4 + 2) * state_bytes


@pytest.mark.parametrize("name", ["mistral", "v2-lite", "gpt-oss"])
def test_a_step_copies_none_of_the_cache(name, tmp_path):
    def peak_of_a_step(length):
        stream = sampler.generate([[*tokens(length, 0), i] for i in range(2)], (), sampler_file.Sampling(4))
        next(stream), next(stream)
        with Watch() as watch:
            next(stream)
        return watch.peak

    sampler = sampler_of(load_model(written_to(tmp_path, name)[0], ON_A_CPU.without([ONEDNN])))
    one_layers_keys = 1000 * sampler._sizes[0] / 2 / sampler.model.spec.layers
    assert peak_of_a_step(1020) - peak_of_a_step(20) < 2 * one_layers_keys  # masks and indices, but no keys or values


def test_a_finished_sequence_makes_room_for_a_waiting_one(tiny):
    passes = Passes(load_model(tiny, ON_A_CPU))
    prompts = [tokens(3, seed) for seed in range(12)]
    answers, _ = write(sampler_of(passes.model, next_logits=passes, most_slots=3), prompts, 30, range(40))
    lengths = list(map(len, answers))
    in_waves = sum(max(lengths[i : i + 3]) for i in range(0, 12, 3))
    assert sum(passes.decoded) == sum(lengths) and len(passes.decoded) < in_waves
    assert all(before >= after for before, after in pairwise(passes.decoded))  # it is full until none is waiting


@pytest.mark.parametrize("memory", [40_000, 80_000, 400_000])
def test_the_cache_stays_within_its_memory_and_the_answers_stay_the_same(tiny, memory):
    passes = Passes(load_model(tiny, ON_A_CPU))
    prompts = [[*tokens(40, seed), i] for seed in range(6) for i in range(3)]
    expected = write(sampler_of(passes.model), prompts, temperature=1.0)
    assert_alike(write(sampler_of(passes.model, next_logits=passes, memory=memory), prompts, temperature=1.0), expected)
    assert max(sum(cache.values()) for cache in passes.caches) <= memory


def test_the_cache_gets_its_memory_before_any_dense_copy(tiny):
    passes = Passes(load_model(tiny, FUSED, method="qlora"))
    prompts = [[i] for i in range(8)]
    roomy = sampler_of(passes.model)
    write(roomy, prompts, 20)
    needed = 8 * (20 * roomy._sizes[0] + passes.model.spec.vocab * sampler_file.LOGITS_BYTES)

    sampler = sampler_of(passes.model, needed + roomy.copies.n_bytes // 2, passes)
    write(sampler, prompts[:1], 1)
    assert sampler.copies.n_bytes == roomy.copies.n_bytes
    write(sampler, prompts, 20)
    assert passes.decoded == [8] * 20 and 0 < sampler.copies.n_bytes <= roomy.copies.n_bytes // 2


@pytest.mark.interpreter
def test_a_graph_is_checked_once_and_gives_way_to_a_later_hook(tiny):
    model, calls = load_model(tiny, Backend(frozenset([CACHED]))), []
    with graphs_on_cpu() as recordings:
        sampler = sampler_of(model)
        assert write(sampler, [[5]], 2) == write(sampler, [[5]], 2) and len(recordings) == 1 + 2
        model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
        write(sampler, [[5]], 3)
    assert len(calls) == len(recordings) == 3


@EACH_KERNEL
@DTYPES
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(6, 2, 40), pytest.param(18, 1, 8, marks=pytest.mark.slow)])
def test_the_decoding_kernel_over_split_keys_against_the_reference(backend, device, dtype, heads, kv_heads, width):
    skip_without(dtype, device)
    cache = KVCache(2, 800, [], torch.device(device))
    running = [Running(slot, None, slot, token=0, position=position) for slot, position in enumerate((799, 1))]
    for sequence in running:
        cache.assign(sequence.slot, None)
    segments = decode_pass(running, decode_inputs(running, cache), cache)[0].segments
    q, k, v = (torch.randn(*shape, width).to(device, dtype) for shape in ((2, heads), *[(1600, kv_heads)] * 2))
    per_head = torch.rand(heads, device=device)
    for options in ((None, None, None), (300, per_head / 50, None), (None, None, 6 * per_head)):
        expected = attention(q.double(), k.double(), v.double(), segments, 0.3, PLAIN, *options)
        assert distance(attention(q, k, v, segments, 0.3, backend, *options), expected) < rounding(dtype)


def test_one_answer_is_written_even_with_no_memory_to_spare_and_that_is_reported(tiny, capsys):
    model = load_model(tiny, ON_A_CPU, method="qlora")
    assert_alike(write(sampler_of(model, spare=0), PROMPTS[:2]), write(sampler_of(model), PROMPTS[:2]))
    assert capsys.readouterr().err.count("train.memory") == 1


def test_a_huge_limit_takes_no_memory_and_a_long_answer_goes_on_in_a_new_cache(tiny, monkeypatch):
    sampler = sampler_of(load_model(tiny, ON_A_CPU))
    expected = write(sampler, PROMPTS, 12, temperature=1.0)
    assert write(sampler, PROMPTS[:1], 10**12, range(330))[0] == write(sampler, PROMPTS[:1], 1)[0]
    monkeypatch.setattr(sampler_file, "LONGEST_STRETCH", 5)
    monkeypatch.setattr(sampler_file, "GROUP", 3)
    assert_alike(write(sampler, PROMPTS, 12, temperature=1.0), expected)


def test_no_sample_depends_on_its_neighbours(tiny):
    sampler = sampler_of(load_model(tiny, ON_A_CPU))
    a, b, c = PROMPTS[:3]
    together, _ = write(sampler, [a, b, a, c], temperature=1.0, seed=5)
    assert write(sampler, [c, a, a], temperature=1.0, seed=5)[0] == [together[i] for i in (3, 0, 2)]
    assert together[0] != together[2] and together[0] != write(sampler, [a], temperature=1.0, seed=6)[0][0]


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op] += 1
        return op(*args, **kwargs or {})


def second_steps_launches(model, spare=2**30):
    sampler = sampler_of(model, spare)
    write(sampler, [list(range(300))], 2)  # which reaches every expert
    stream = sampler.generate([[5, 6]], (), sampler_file.Sampling(3))
    next(stream)
    with Launches() as launches:
        next(stream)
    return launches.counts


@pytest.mark.parametrize(
    ("config", "backend", "lora"),
    [(LLAMA, FUSED, {}), (LLAMA, ON_A_CPU, {"dora": True}), (families.QWEN2, FUSED, {})],
    ids=["lora", "dora", "biases"],
)
def test_while_memory_is_free_qlora_dequantises_once_and_its_adapters_add_no_launch(
    config, backend, lora, tmp_path, monkeypatch
):
    folder = write_model(tmp_path, config)
    model = load_model(folder, backend, method="qlora", **lora)
    expected = write(sampler_of(load_model(folder, PLAIN, method="qlora", **lora)), PROMPTS)
    for spare in (0, 200_000, 2**30):
        assert_alike(write(sampler_of(model, spare), PROMPTS), expected)

    folded = second_steps_launches(model)
    with model.adapters_off():
        assert second_steps_launches(model) == folded
    assert second_steps_launches(model, spare=0).total() > 1.5 * folded.total()

    sampler = sampler_of(model)
    write(sampler, [list(range(300))], 2)
    monkeypatch.setattr("minitune.ops.nf4.dequantize_into", None)
    assert write(sampler, PROMPTS)[0] == expected[0]


def test_an_edited_dora_is_not_merged_away(tiny, monkeypatch):
    forward = DoRA.forward
    monkeypatch.setattr(DoRA, "forward", lambda *arguments: 1.1 * forward(*arguments))
    found, expected = (
        write(sampler_of(load_model(tiny, way, method="lora", dora=True)), PROMPTS) for way in (FUSED, PLAIN)
    )
    assert_alike(found, expected)


def without_copies(sampler):
    sampler._with_copies = lambda most_bytes: torch.no_grad()(sampler.forward)
    return sampler


def test_a_small_update_is_not_lost_by_folding_it_into_16_bit_weights(tiny):
    model = load_model(tiny, FUSED, dtype=torch.bfloat16, method="lora")
    for lora in model.loras().values():
        lora.B.data *= 0.01
    assert write(sampler_of(model), PROMPTS) == write(without_copies(sampler_of(model)), PROMPTS)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), max_size=4), min_size=1, max_size=12))
def test_the_tree_stores_each_shared_run_once(paths):
    sequences = [np.repeat(np.array(path, dtype=np.int64), 16) for path in sorted(paths)]
    prefixes = longest_shared(sequences)
    nodes = {node for prefix in prefixes for node in path_to(prefix)}
    stored = sum(len(node.tokens) - node.start for node in nodes)
    for sequence, prefix in zip(sequences, prefixes, strict=True):
        shared = [token for node in path_to(prefix) for token in node.tokens[node.start :]]
        assert shared == sequence[: len(shared)].tolist()
        stored += len(sequence) - len(shared)
    assert stored == 16 * len({tuple(path[: n + 1]) for path in paths for n in range(len(path))})


def test_a_graph_that_replays_nan_fails_its_check(monkeypatch):
    monkeypatch.setattr(cuda_graph, "_distance_from_eager", lambda *_: float("nan"))
    assert not cuda_graph.passes_its_check(None, torch.device("cpu"))
