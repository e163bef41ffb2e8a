"""Each turn is trained once, after the prompt that it was sampled after and that a server sends."""

import numpy as np
import pytest
import torch

import minitune
from minitune.agents.episode import Episode
from minitune.sampling import cuda_graph, sampler
from tests.agents.conftest import CHATML, END, FORGETFUL, ROWS, calling, config_for, stock, write_agent_model
from tests.data.templates import source_of
from tests.support import assert_all_close, newer, slow_but

THOUGHT = "<think>\nLook it up.\n</think>\n\n"
ANSWER = f"There are 12.{END}"
SCRIPTS = [
    [THOUGHT + calling(), THOUGHT + calling(arguments='{"part": "nut"}'), THOUGHT + ANSWER],
    [calling(arguments='{"part":"bolt"}'), f"It is 3.{END}"],  # the template spaces that differently
    [f"Who knows?{END}"],
]


@pytest.fixture
def turns(monkeypatch):
    """For each episode, each turn's prompt as the sampler had it, its tokens, and their log-probabilities."""
    by_episode, prompts = {}, {}
    add, prefill = Episode.add, sampler.Sampler._prefill_prompts

    def noting_prompts(self, forward, sequences, cache):
        prompts.update({request.number: list(request.tokens) for request in sequences})
        prefill(self, forward, sequences, cache)

    def noting_tokens(episode, drawn):
        own = by_episode.setdefault(drawn.sequence, [])
        if not episode.answer:
            own.append((prompts[drawn.sequence], [], []))
        own[-1][1].append(drawn.token)
        own[-1][2].append(drawn.log_probability)
        add(episode, drawn)

    monkeypatch.setattr(sampler.Sampler, "_prefill_prompts", noting_prompts)
    monkeypatch.setattr(Episode, "add", noting_tokens)
    return by_episode


def log_p_of(model, prompt, tokens):
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(dim=1)[range(len(tokens)), tokens]


def assert_trained_as_sampled(episode, own_turns):
    trained = []
    for branch in episode.branches:
        edges = np.flatnonzero(np.diff(branch.supervised, append=False)) + 1
        trained += [(branch.tokens[:a].tolist(), branch.tokens[a:b].tolist()) for a, b in edges.reshape(-1, 2)]
    assert trained == [(prompt, tokens) for prompt, tokens, _ in own_turns]


@pytest.mark.parametrize("template", [CHATML, FORGETFUL], ids=["kept", "rewritten"])
@pytest.mark.parametrize("family", slow_but([None, "qwen3.5"], [None, "qwen3.5", "gemma-4-e"]))
def test_the_gradient_is_that_of_each_turn_on_its_own(template, family, script, turns, tmp_path):
    folder = write_agent_model(tmp_path, template, family)
    trainer = minitune.Trainer(config_for(folder, samples=3, scale_rewards=False), "train.method=full")
    script(trainer.planned.source.tokenizer, *SCRIPTS)
    metrics = trainer.forward_backward(trainer.encode(ROWS))

    model = newer.load(folder)
    loss = 0
    for number, advantage in enumerate([2 / 3, -1 / 3, -1 / 3]):
        for prompt, tokens, sampled in turns[number]:
            log_p = log_p_of(model, prompt, tokens)
            torch.testing.assert_close(torch.tensor(sampled), log_p.detach(), atol=2e-3, rtol=0)  # the KV cache's
            loss -= advantage * log_p.sum()
    n_sampled = sum(len(tokens) for own in turns.values() for _, tokens, _ in own)
    (loss / n_sampled).backward()
    ours = {name: parameter.grad for name, parameter in trainer.model.named_parameters()}
    assert_all_close(ours, {name: newer.view(model, name, lambda p: p.grad) for name in ours}, 2e-4)

    assert metrics["supervised_tokens"] == n_sampled and (metrics["turns"], metrics["tool_calls"]) == (2, 1)
    assert metrics["computed_tokens"] < len(turns[0][0][0]) + 2 * n_sampled + 100  # the prompt is there once


def test_it_forks_only_where_the_template_rewrites(play, turns, tmp_path):
    episodes = play(*SCRIPTS)
    assert [len(episode.branches) for episode in episodes] == [1, 2, 1]
    turns.clear()
    episodes = play(*SCRIPTS, model=write_agent_model(tmp_path, FORGETFUL))
    assert [len(episode.branches) for episode in episodes] == [3, 2, 1]
    for number, episode in enumerate(episodes):
        assert_trained_as_sampled(episode, turns[number])


def test_ids_that_their_text_would_not_give_are_kept(play, turns, chatml):
    tokenizer = minitune.load(chatml).tokenizer
    spelled = [token for letter in "the number is\n" for token in tokenizer.encode(letter)]
    assert spelled != tokenizer.encode("the number is\n")
    (episode,) = play([spelled + tokenizer.encode(calling()), ANSWER])
    assert len(episode.branches) == 1 and episode.tokens[: len(spelled)] == spelled
    assert_trained_as_sampled(episode, turns[0])


@pytest.mark.slow
@pytest.mark.parametrize("template", [CHATML, FORGETFUL], ids=["kept", "rewritten"])
def test_a_turn_reads_only_what_is_new(play, template, tmp_path, monkeypatch):
    read = []
    prefill = sampler.prefill
    monkeypatch.setattr(sampler, "prefill", lambda f, spans, *rest: (read.extend(spans), prefill(f, spans, *rest)))
    model = write_agent_model(tmp_path, template)
    episode, _ = play(*[[THOUGHT + calling()] * 20] * 2, model=model, max_turns=20, max_result_tokens=8)
    assert episode.n_turns == 20 and sum(len(span.tokens) for span in read) < 2 * len(episode.branches[-1])


@pytest.mark.parametrize("way", ["few slots", "short slots", "graph"])
def test_however_the_cache_is_laid_out(play, turns, way, tmp_path, monkeypatch):
    """A CUDA graph runs the slots that wait too. Here its steps are run anew, and not replayed."""
    if way == "few slots":
        monkeypatch.setattr(sampler, "SLOTS", 2)
    elif way == "short slots":
        monkeypatch.setattr(sampler, "LONGEST_STRETCH", 70)
    else:
        monkeypatch.setattr(sampler.Sampler, "uses_graph", True)
        monkeypatch.setattr(sampler, "GraphedSteps", lambda: lambda *step: cuda_graph.GraphedSteps()(*step))
        monkeypatch.setattr(cuda_graph, "capture_graph", lambda run: None)
    folder = write_agent_model(tmp_path, family="qwen3.5")
    episodes = play([calling(), ANSWER], ["Well, well. " + calling(), ANSWER], [ANSWER], model=folder)
    model = newer.load(folder)
    for number, episode in enumerate(episodes):
        assert_trained_as_sampled(episode, turns[number])
        for prompt, tokens, sampled in turns[number]:
            torch.testing.assert_close(torch.tensor(sampled), log_p_of(model, prompt, tokens), atol=2e-3, rtol=0)


QWEN3_5 = "<tool_call>\n<function=stock>\n<parameter=part>\n0123\n</parameter>\n</function>\n</tool_call><|im_end|>"
GEMMA = '<|tool_call>call:stock{part:<|"|>0123<|"|>}<tool_call|><|tool_response>'
LLAMA = '{"name": "stock", "parameters": {"part": "0123"}}'
ANALYSIS = "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant"
HARMONY = ' to=functions.stock<|channel|>commentary json<|message|>{"part": "0123"}<|call|>'
AS_IT_WRITES = '<|channel|>commentary to=functions.stock <|constrain|>json<|message|>{"part":"0123"}<|call|>'
FINAL = "<|channel|>final<|message|>There are 12.<|return|>"
JSON = calling(arguments='{"part": "0123"}')
# A template, its variables, a call, an answer, and the branches of two calls and that answer.
FORMATS = [
    ("qwen3", {}, THOUGHT + JSON, THOUGHT + ANSWER, 1),
    ("qwen3", {"enable_thinking": False}, JSON, ANSWER, 3),
    ("qwen3.5-think", {}, THOUGHT.removeprefix("<think>\n") + QWEN3_5, THOUGHT.removeprefix("<think>\n") + ANSWER, 1),
    ("qwen3.5-nothink", {}, "Let me see.\n\n" + QWEN3_5, ANSWER, 1),
    ("llama-3.1", {}, LLAMA + "<|eot_id|>", "There are 12.<|eot_id|>", 1),
    ("llama-3.1", {}, f"<|python_tag|>{LLAMA}; {LLAMA}<|eot_id|>", "There are 12.<|eot_id|>", 3),
    ("gemma-4-e", {}, GEMMA, "There are 12.<turn|>", 1),
    ("gemma-4-31b", {}, GEMMA, "There are 12.<turn|>", 2),
    (
        "gemma-4-31b",
        {"enable_thinking": True},
        "<|channel>thought\nLook.\n<channel|>" + GEMMA,
        "There are 12.<turn|>",
        None,
    ),
    ("gpt-oss", {}, ANALYSIS + HARMONY, ANALYSIS + FINAL, 1),
    ("gpt-oss", {}, ANALYSIS + AS_IT_WRITES, FINAL, 3),
]


@pytest.mark.parametrize(
    ("name", "variables", "call", "answer", "n_branches"), FORMATS, ids=[one[0] for one in FORMATS]
)
def test_each_familys_calls_and_served_prompts(play, turns, name, variables, call, answer, n_branches, tmp_path):
    folder = write_agent_model(tmp_path, source_of(name) + "{# <|constrain|> #}")
    rows = [ROWS[0] | {"chat_template_kwargs": variables}]
    (episode,) = play([call, call, answer], model=folder, rows=rows, max_tokens=200)
    assert [message["content"] for message in episode.messages if message["role"] == "tool"] == ["12", "12"]
    assert (episode.ending, episode.n_errors) == ("answer", 0) and episode.answer.endswith("There are 12.")
    assert_trained_as_sampled(episode, turns[0])
    assert len(episode.branches) == (n_branches or len(episode.branches))

    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    template = play.trainer.planned.encoder.template
    history = [template.handed_over(message) for message in episode.history]
    for number, (prompt, _, _) in enumerate(turns[0]):
        options = {"tools": [stock], "add_generation_prompt": True, "tokenize": False}
        assert tokenizer.decode(prompt) == tokenizer.apply_chat_template(
            history[: 1 + 2 * number], **options, **variables
        )
