from itertools import groupby

from minitune.config import DataConfig
from minitune.data.dataset import load_dataset
from minitune.data.tokenizer import Tokenizer
from minitune.hub import ModelFiles
from tests.support.jobs import write_jsonl


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]
    return {"messages": ([{"role": "system", "content": system}] if system else []) + turns}


class Reader:
    """Takes rows through a tokenizer, and shows what came out."""

    def __init__(self, model, folder):
        self.tokenizer, self.path = Tokenizer(ModelFiles(str(model))), folder / "rows.jsonl"

    def read(self, rows=None, **settings):
        if rows is not None:
            write_jsonl(self.path, rows)
        return load_dataset(DataConfig(str(self.path), **settings), self.tokenizer, 10**6, seed=0).train

    def one(self, row, **settings):
        (example,) = self.read([row], **settings)
        return example

    def text(self, example):
        return self.tokenizer.decode(example.tokens.tolist())

    def spans(self, example):
        runs = groupby(zip(example.tokens.tolist(), example.supervised, strict=True), key=lambda pair: pair[1])
        return [self.tokenizer.decode([token for token, _ in run]) for supervised, run in runs if supervised]

    def count(self, example, token):
        return int((example.tokens == self.tokenizer.id_of(token)).sum())
