"""A family from outside that is written naively works, or gets a message."""

import re

import pytest
import torch

import minitune
from tests.support import assert_all_close


class NaiveBlock(minitune.Block):
    def forward(self, x, context):
        x = x + self.self_attn(self.input_layernorm(x), context)
        return x + self.mlp(self.post_attention_layernorm(x))


def family(**members):
    return type("Mine", (minitune.LlamaSpec,), members | {"__module__": __name__})


def with_forward(forward):
    block = type("MyBlock", (minitune.Block,), {"forward": forward})
    return family(make_block=lambda s, i, b: block(s, s.make_attention(i, b), s.make_mlp(i, b), b))


def test_a_block_need_not_know_that_the_last_one_may_skip_rows(job):
    expected, answer = job.train("train.optimizer=sgd"), minitune.load(job.output).generate("Hi", max_tokens=6)
    minitune.register_family("llama", with_forward(NaiveBlock.forward))
    assert_all_close(job.train("train.optimizer=sgd"), expected, 1e-5)
    assert minitune.load(job.output).generate("Hi", max_tokens=6) == answer


def forgetful(self, x, context):
    return x + self.mlp(x)


SLIPS = {
    "no context": (with_forward(lambda self, x: x), "takes (x, context)"),
    "no return": (with_forward(lambda self, x, context: None), "returns a tensor"),
    "torch's linear": (with_forward(lambda s, x, c: minitune.project(x, [torch.nn.Linear(2, 2)])), "minitune.Linear"),
    "no classmethod": (family(read=lambda cls, fields: None), "is a @classmethod"),
    "no index": (family(make_mlp=lambda self, backend: None), "take (index, backend)"),
    "a tuple of names": (family(names=("model", "embed_tokens", "layers", "norm")), "minitune.ModuleNames"),
    "other names": (family(names=minitune.ModuleNames(norm="ln")), "Only in the model: model.ln.weight"),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_mistake_gets_a_message(job, slip):
    spec, words = SLIPS[slip]
    minitune.register_family("llama", spec)
    with pytest.raises(minitune.UserError, match=re.escape(words)):
        minitune.train(job.config)


def test_generating_needs_the_cache(tiny):
    minitune.register_family("llama", with_forward(forgetful))
    with pytest.raises(minitune.UserError, match=r"context\.update_kv_cache"):
        minitune.load(tiny).generate("Hi")


def test_mistakes_in_registering():
    class Half(minitune.Spec):
        def make_block(self, index, backend): ...

    with pytest.raises(minitune.UserError, match="Half lacks read"):
        minitune.register_family("half", Half)
    with pytest.raises(minitune.UserError, match=r"model_type, and then a subclass of minitune\.Spec"):
        minitune.register_family(minitune.LlamaSpec, "swapped")
