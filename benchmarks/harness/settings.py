"""Settings that an 8B QLoRA step says nothing about. Each is a real model's shapes, with random weights."""

from dataclasses import dataclass, replace
from typing import Any, Self

QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
QWEN3 |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 36, "tie_word_embeddings": True}
QWEN3_4B = QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728}
QWEN3_06B = QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_hidden_layers": 28}
QWEN3_30B = QWEN3 | {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 4}
QWEN3_30B |= {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN3_5_9B = QWEN3 | {"model_type": "qwen3_5_text", "hidden_size": 4096, "intermediate_size": 12288, "head_dim": 256}
QWEN3_5_9B |= {"num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 8, "vocab_size": 248320}
TINY = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 16, "num_experts": 8}
TINY |= {"head_dim": 16, "num_hidden_layers": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


@dataclass(frozen=True)
class Work:
    """What one step does: it trains on so many examples of a length, or it writes so many answers."""

    examples: int
    length: int
    samples: bool = False
    published: str = ""  # another trainer's figure

    def __str__(self) -> str:
        if self.samples:
            return f"writing {self.examples} x {self.length:,} tokens"
        return f"training on {self.examples} x {self.length:,} tokens"


@dataclass(frozen=True)
class Setting:
    """A model, how it is trained, and what is timed on it."""

    name: str
    config: dict[str, Any]
    overrides: tuple[str, ...]
    works: tuple[Work, ...]

    def in_miniature(self) -> Self:
        works = tuple(Work(min(work.examples, 2), 8, work.samples) for work in self.works)
        return replace(self, config=self.config | TINY, works=works)


NF4 = ("model.quantize=nf4",)
SETTINGS = {
    "Experts": Setting("4 blocks of Qwen3-30B-A3B, QLoRA", QWEN3_30B, NF4, (Work(8, 1024), Work(1, 1024))),
    "Experts in 16 bits": Setting("4 blocks of Qwen3-30B-A3B, LoRA", QWEN3_30B, (), (Work(8, 1024),)),
    "Qwen3.5": Setting("8 blocks of Qwen3.5-9B, QLoRA", QWEN3_5_9B, NF4, (Work(8, 512), Work(1, 4096))),
    "4B, and decoding": Setting(
        "Qwen3-4B, LoRA",
        QWEN3_4B,
        (),
        (
            Work(1, 16384, published="prime-rl on an H100: 6,229 tokens/s in 23.3 GiB"),
            Work(64, 64, samples=True),
            Work(1, 64, samples=True),
        ),
    ),
    "0.6B": Setting(
        "Qwen3-0.6B in full",
        QWEN3_06B,
        ("train.method=full",),
        (Work(1, 8192, published="prime-rl on an H100: 26,005 tokens/s"), Work(8, 256)),
    ),
}
