"""Tiny models that write what a script says. Only the choice of tokens is scripted: the logits are the model's own."""

import re
from itertools import count

import pytest

import minitune
from minitune.sampling import sampler
from tests.data.templates import MARKER
from tests.support import ROOT, newer
from tests.support.tiny import write_model, write_tokenizer

CHATML = (ROOT / "minitune/data/templates/chatml.jinja").read_text()
# As Qwen3's does, it drops the reasoning of earlier turns.
FORGETFUL = CHATML.replace('(message.content or "")', 'message.content.split("</think>")[-1].lstrip()')
END = "<|im_end|>"
ROWS = [{"prompt": "How many bolts are there?", "answer": "12", "level": 1}]
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


def stock(part: str) -> int:
    """Counts.

    Args:
        part: Its name.
    """
    return 3 * len(part)


def calling(name="stock", arguments='{"part": "bolt"}', end=END):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>{end}'


def write_agent_model(folder, template=CHATML, family=None):
    if family:
        (
            newer.write(folder, newer.VARIANTS[family]) / "generation_config.json"
        ).unlink()  # its EOS is another token here
    else:
        write_model(folder, vocab_size=340, max_position_embeddings=8192)
    return write_tokenizer(folder, special=sorted(set(re.findall(MARKER, template))), tags=TAGS, chat_template=template)


def scripted_draw(encode, scripts, choose):
    """A `draw` by which each episode writes the turns of one script. A turn is a text, or its ids."""
    to_come = {}

    def draw(logits, sampling, streams):
        tokens = []
        for stream in streams:
            if stream not in to_come:
                turns = scripts[choose(stream) % len(scripts)]
                to_come[stream] = [t for turn in turns for t in (encode(turn) if isinstance(turn, str) else turn)]
            tokens.append(to_come[stream].pop(0))
        log_p = (logits.float() / (sampling.temperature or 1)).log_softmax(dim=1)
        return tokens, log_p[range(len(tokens)), tokens].tolist()

    return draw


@pytest.fixture(scope="session")
def chatml(tmp_path_factory):
    return write_agent_model(tmp_path_factory.mktemp("chatml"))


@pytest.fixture
def script(monkeypatch):
    """`script(tokenizer, *scripts)`: episodes take them in turn, as they start."""

    def script(tokenizer, *scripts):
        numbers = count()
        monkeypatch.setattr(sampler, "draw", scripted_draw(tokenizer.encode, scripts, lambda _: next(numbers)))

    return script


def config_for(model, **grpo):
    return {
        "model": {"name": str(model), "dtype": "fp32"},
        "data": {"max_length": 4096},
        "train": {"objective": "grpo", "device": "cpu", "debug": False, "micro_tokens": 4096},
        "grpo": {"tools": [stock], "rewards": ["number"], "max_tokens": 128, "max_turns": 4, "samples": 2} | grpo,
    }


@pytest.fixture
def play(chatml, script):
    """`play(*scripts, **settings)`: an episode for each script."""

    def play(*scripts, model=chatml, rows=ROWS, overrides=(), **grpo):
        play.trainer = trainer = minitune.Trainer(config_for(model, **grpo), *overrides)
        script(trainer.planned.source.tokenizer, *scripts)
        (play.group,) = trainer.sample(trainer.encode(rows), n=len(scripts))
        return play.group.episodes

    return play
