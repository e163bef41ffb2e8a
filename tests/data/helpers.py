from itertools import groupby

from minitune.config import DataConfig
from minitune.data.dataset import load_dataset
from minitune.data.encoder import Encoder
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.io.hub import ModelFiles
from tests.support import real
from tests.support.jobs import write_jsonl
from tests.support.tiny import LLAMA, write_config, write_tokenizer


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
        sources = self.path if isinstance(self.path, tuple) else str(self.path)
        return self.load(DataConfig(sources, **settings)).train

    def load(self, config, seed=0, **options):
        return load_dataset(config, Encoder(config, self.tokenizer), seed, **options)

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


MARKERS = "<|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|EOT|>".split()  # noqa: SIM905
MARKERS += ["<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"]
# What each stock template writes around an answer, read from its source.
ANSWERS = {
    "deepseek-coder": "{}\n<|EOT|>",
    "deepseek-llm-chat": " {}</s>",
    "deepseek-r1-distill": "{}<｜end▁of▁sentence｜>",
    "deepseek-v2-lite": " {}</s>",
    "falcon-11b": "{}",
    "llama-2-chat": " {} </s>",
    "llama-3": "{}<|eot_id|>",
    "llama-3.1": "{}<|eot_id|>",
    "mistral-7b-instruct-v0.1": "{}</s>",
    "qwen2.5": "{}<|im_end|>",
    "qwen3": "{}<|im_end|>",
}


def reader_for(tmp_path, **tokenizer):
    write_config(tmp_path, LLAMA)
    return Reader(write_tokenizer(tmp_path, **tokenizer), tmp_path)


def with_stock(name, tmp_path):
    return reader_for(tmp_path, special=MARKERS, chat_template=real(f"templates/{name}.jinja").read_text())
