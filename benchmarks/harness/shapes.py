"""The sizes of the random models."""

from dataclasses import dataclass
from typing import Any

GIB = 2**30


@dataclass(frozen=True)
class Shape:
    """A Llama's sizes."""

    name: str
    hidden: int
    ffn: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int

    def config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "hidden_size": self.hidden,
            "intermediate_size": self.ffn,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab,
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000.0,
            "tie_word_embeddings": False,
            "bos_token_id": 256,
            "eos_token_id": 257,
        }

    def matrices(self) -> dict[str, tuple[int, int]]:
        """A block's, each with its outputs and inputs."""
        keys = self.hidden // self.heads * self.kv_heads
        return {
            "self_attn.q_proj": (self.hidden, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, self.hidden),
            "mlp.gate_proj": (self.ffn, self.hidden),
            "mlp.up_proj": (self.ffn, self.hidden),
            "mlp.down_proj": (self.hidden, self.ffn),
        }

    def weight_bytes(self, nf4: bool) -> float:
        """In 16 bits, or with the blocks in 4 bits and their scales."""
        in_blocks = self.layers * sum(outputs * inputs for outputs, inputs in self.matrices().values())
        return in_blocks * (0.52 if nf4 else 2) + 2 * 2 * self.vocab * self.hidden


# The widths of Qwen3.5-0.8B, with a third of its layers, and an eighth of its vocabulary.
MID_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "vocab_size": 32768,
    "tie_word_embeddings": True,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
LLAMA_8B = Shape("Llama 3.1 8B", hidden=4096, ffn=14336, layers=32, heads=32, kv_heads=8, vocab=128256)
MINIATURE = Shape("a miniature Llama", hidden=64, ffn=128, layers=2, heads=4, kv_heads=2, vocab=320)
