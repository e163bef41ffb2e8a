"""Tiny random models on disk, made with no download."""

import json

import numpy as np
import tokenizers
import torch
from safetensors.torch import save_file

from minitune.batch import Example
from minitune.data.packing import Packing, pack
from minitune.io.hub import ModelFiles
from minitune.layers.experts import RoutedExperts, stack_adapters
from minitune.layers.lora import LoRA
from minitune.models.adapt import add_lora, set_storage
from minitune.models.decoder import Decoder
from minitune.models.families import read_spec
from minitune.training.objective import Objective
from minitune.weights.checkpoint import Checkpoint
from minitune.weights.load import load_weights
from minitune.weights.stacked_names import StackedNames
from minitune.weights.write import LazyTensors
from tests.support import FUSED

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 330,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 512,
}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_8B = LLAMA | {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": LLAMA3_ROPE | {"rope_type": "llama3", "original_max_position_embeddings": 8192},
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def write_tokenizer(folder, special=("<|turn|>", "<|end|>"), tags=("<think>", "</think>"), **config):
    """Bytes and a few merges, so that any text has tokens and some tokens start with a space."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["user\nassistant\nsystem\nAnswer: Paris is the number one and two"] * 4, trainer)
    backend.add_special_tokens(["<s>", "</s>", *special])
    backend.add_tokens(list(tags))
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def write_model(folder, base=LLAMA, dtype=torch.float32, **changes):
    """Weights large enough that attention is far from uniform, with norms off 1 and biases off 0.

    The names come from our own modules. `reference.load` fails unless transformers wants exactly those.
    """
    generator = torch.Generator().manual_seed(1)
    tensors = {}
    for name, slot in Decoder(read_spec(write_config(folder, base | changes)), dtype, FUSED).state_dict().items():
        noise = torch.randn(slot.shape, generator=generator)
        value = noise * 1.5 * slot.shape[1] ** -0.5 if slot.ndim == 2 else 0.3 * noise + name.endswith("weight")
        tensors[name] = value.to(dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return write_tokenizer(folder)


def meta_model(config_path, backend=FUSED, dtype=torch.float32, method="full", **lora):
    """`method` is full, lora or qlora."""
    model = Decoder(read_spec(config_path), dtype, backend)
    if method != "full":
        add_lora(model, **{"rank": 4, "alpha": 12, "dropout": 0.0, "targets": "all", "also_train": ()} | lora)
    set_storage(model, nf4=method == "qlora")
    return model


def load_model(folder, backend=FUSED, device="cpu", dtype=torch.float32, method="full", stacked=False, **lora):
    """With non-zero adapters: while B is zero, A has no gradient and a wrong adapter changes nothing."""
    model = meta_model(folder / "config.json", backend, dtype, method, **lora)
    load_weights(model, Checkpoint(ModelFiles(str(folder))), torch.device(device), seed=0)
    generator = torch.Generator().manual_seed(2)
    for module in model.modules():
        if isinstance(module, LoRA):
            module.B.data.copy_(0.05 * torch.randn(module.B.shape, generator=generator))
    if stacked:
        stack_adapters(model)
    return model


def assert_grouped_if_it_can_be(model):
    has_the_path = not model.head.is_cuda or torch.cuda.get_device_capability() >= (8, 0)
    assert all(module.is_grouped == has_the_path for module in model.modules() if isinstance(module, RoutedExperts))


def random_examples(lengths=(23, 2, 41, 9), vocab=300, seed=0):
    rng = np.random.default_rng(seed)
    examples = []
    for n in lengths:
        supervised = rng.random(n) < 0.6
        supervised[0], supervised[-1] = False, True
        examples.append(Example(rng.integers(0, vocab, n, dtype=np.int32), supervised, f"row {len(examples)}"))
    return examples


def sharing_examples():
    """A long prefix with a shorter one inside it, supervised rows among the shared, a repeat, a prefix of another."""
    first, second, third, stranger = random_examples((70, 30, 25, 21))

    def joined(start, length, rest):
        parts = (
            np.concatenate([getattr(start, part)[:length], getattr(rest, part)]) for part in ("tokens", "supervised")
        )
        return Example(*parts)

    branch = joined(first, 40, second)
    shorter = Example(first.tokens[:33], np.arange(33) > 28)
    return [first, stranger, branch, joined(branch, 60, third), joined(first, 18, third), first, shorter]


def all_logits(model, examples):
    """Packed together, for every token of each example but its last."""
    (batch,) = pack([Example(e.tokens, np.arange(len(e)) > 0) for e in examples], Packing(2**20))
    batch = batch.to(model.head.device)
    with torch.no_grad():
        logits = model.logits(model.hidden_states(model.embed(batch.tokens), batch))
    return torch.cat([logits[batch.owners == i] for i in range(len(examples))])


def loss_and_gradients(model, examples, how=None, scale=1.0):
    model.zero_grad()
    count, totals = sum(example.n_supervised for example in examples), {}
    for batch in pack(examples, how or Packing()):
        loss, shares = Objective().batch_loss(model, batch.to(model.head.device), count, len(examples))
        (loss * scale).backward()
        totals = {name: totals.get(name, 0) + share for name, share in shares.items()}
    gradients = {name: p.grad / scale for name, p in model.named_parameters() if p.requires_grad}
    apart = StackedNames(model).split(LazyTensors(gradients, gradients.get))
    return totals | {name: apart.fetch(name) for name in apart.slots}
