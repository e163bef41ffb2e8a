"""Tiny models that see, and what transformers makes of a chat with pictures."""

import importlib
import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch

import minitune
from tests.support import llama_cpp, newer
from tests.support.tiny import write_tokenizer

transformers = pytest.importorskip("transformers")

TOWER = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 48}
QWEN_TOWER |= {"num_position_embeddings": 36, "patch_size": 4}
DEEPSTACK = QWEN_TOWER | {"deepstack_visual_indexes": [0, 2]}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
UNIFIED_TOWER = {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 80}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
QWEN3_VL = newer.SIZES | {"model_type": "qwen3_vl_text", "head_dim": 16, "rope_parameters": MROPE}
QWEN3_VL |= {"num_hidden_layers": 3}
QWEN3_VL_MOE = QWEN3_VL | {"model_type": "qwen3_vl_moe_text", "num_experts": 6, "num_experts_per_tok": 2}
QWEN3_VL_MOE |= {"moe_intermediate_size": 16}
BOTH_WAYS = {"use_bidirectional_attention": "vision"}
UNIFIED = newer.GEMMA4 | BOTH_WAYS | {"model_type": "gemma4_unified_text"}

# What each kind's template writes, its tokens (the image's own is the first), and its processor's settings.
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
KINDS = {
    "idefics3": (
        "<image>",
        ["<image>", "<fake_token_around_image>", "<global-img>", *(f"<row_{i}_col_{j}>" for i in "12" for j in "12")],
        COLOURS | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    ),
    "qwen3_vl": (
        "<|vision_start|><|image_pad|><|vision_end|>",
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        COLOURS | {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 1536}},
    ),
    "gemma3": (
        "<start_of_image>",
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        COLOURS | {"size": {"height": 24, "width": 24}},
    ),
    "gemma4": ("<|image|>", ["<|image|>", "<|image>", "<image|>"], {"patch_size": 4, "max_soft_tokens": 70}),
}
IMAGE_ID = 300
QWEN_IDS = {"vision_start_token_id": 301, "vision_end_token_id": 302, "video_token_id": 328}
FAMILIES = {
    "smolvlm": ("idefics3", "idefics3", newer.SIZES | {"model_type": "llama"}, TOWER | {"image_size": 16}, {}),
    "qwen3-vl": ("qwen3_vl", "qwen3_vl", QWEN3_VL, DEEPSTACK, QWEN_IDS),
    "qwen3-vl-moe": ("qwen3_vl", "qwen3_vl_moe", QWEN3_VL_MOE, DEEPSTACK, QWEN_IDS),
    "qwen3.5": ("qwen3_vl", "qwen3_5", llama_cpp.MODELS["qwen35"], QWEN_TOWER, QWEN_IDS),
    "qwen3.5-moe": ("qwen3_vl", "qwen3_5_moe", llama_cpp.MODELS["qwen35moe"], QWEN_TOWER, QWEN_IDS),
    "gemma-3": ("gemma3", "gemma3", newer.GEMMA3, TOWER | {"image_size": 24}, {"mm_tokens_per_image": 9}),
    "gemma-4": ("gemma4", "gemma4", newer.GEMMA4 | BOTH_WAYS, GEMMA4_TOWER | {"standardize": True}, {}),
    "gemma-4-e": ("gemma4", "gemma4", newer.GEMMA4_E, GEMMA4_TOWER | {"use_clipped_linears": True}, {}),
    "gemma-4-12b": ("gemma4", "gemma4_unified", UNIFIED, UNIFIED_TOWER, {}),
}
IMAGE_PROCESSORS = {"idefics3": "Idefics3", "qwen3_vl": "Qwen2VL", "gemma3": "Gemma3", "gemma4": "Gemma4"}
PROCESSORS = IMAGE_PROCESSORS | {"qwen3_vl": "Qwen3VL"}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def write_model(folder, family):
    kind, model_type, text, tower, others = FAMILIES[family]
    placeholder, tokens, settings = KINDS[kind]
    text = text | {"bos_token_id": 296, "eos_token_id": 297}
    id_key = "image_token_index" if kind == "gemma3" else "image_token_id"
    newer.write(
        folder, {"model_type": model_type, "text_config": text, "vision_config": tower, id_key: IMAGE_ID} | others
    )
    (folder / "generation_config.json").unlink()

    def with_bounds(tensors):
        bounds = {name: torch.tensor(1.5 if name.endswith("max") else -1.2) for name in tensors}
        return {name: bounds[name] if name.endswith(("_max", "_min")) else x for name, x in tensors.items()}

    newer.rewrite(folder, with_bounds)
    named = {"extra_special_tokens": dict(zip(["image_token", "boi_token", "eoi_token"], tokens, strict=False))}
    template = TEMPLATE.replace("PLACEHOLDER", placeholder)
    write_tokenizer(
        folder, ["<|turn|>", "<|end|>", *tokens], ["\n\n"], chat_template=template, **named if kind == "gemma3" else {}
    )
    types = {
        "image_processor_type": f"{IMAGE_PROCESSORS[kind]}ImageProcessor",
        "processor_class": f"{PROCESSORS[kind]}Processor",
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | types))
    length = {"idefics3": {"image_seq_len": 4}, "gemma3": {"image_seq_length": 9}}.get(kind, {})
    (folder / "processor_config.json").write_text(json.dumps(length | {"processor_class": types["processor_class"]}))
    return folder


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return cache(lambda family: write_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(autouse=True)
def googles_mask(monkeypatch):
    """For the 12B, transformers has the mask that it documents only under a static cache. This gives it always."""
    module = importlib.import_module("transformers.models.gemma4_unified.modeling_gemma4_unified")
    monkeypatch.setattr(module, "create_masks_for_generate", module.create_masks_for_vision_model)


def picture(seed, width=40, height=24):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.BICUBIC)


def asking(*parts):
    """A user's turn of texts and pictures."""
    kinds = ["text" if isinstance(part, str) else "image" for part in parts]
    return {"role": "user", "content": [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]}


def saying(text):
    return {"role": "assistant", "content": text}


def trainer_of(folder, *overrides):
    train = {"device": "cpu", "micro_tokens": 2048, "batch_size": 4}
    return minitune.Trainer({"model": {"name": str(folder), "dtype": "fp32"}, "train": train}, *overrides)


def their_inputs(folder, family, messages, prompt=False):
    """The Qwen and Gemma 4 processors need torchvision as a whole, so they are called a step at a time."""
    kind, model_type, *_ = FAMILIES[family]
    _, (token, start, end, *_), _ = KINDS[kind]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    parts = [part for turn in messages if isinstance(turn["content"], list) for part in turn["content"]]
    pictures = [part["image"] for part in parts if part["type"] == "image"]
    if not pictures:
        return {"input_ids": tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids}
    if kind in ("idefics3", "gemma3"):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        return dict(processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"))

    image_processor = getattr(transformers, f"{IMAGE_PROCESSORS[kind]}ImageProcessorPil").from_pretrained(folder)
    whole_cells = {"patch_size": 12, "pooling_kernel_size": 1} if model_type == "gemma4_unified" else {}
    inputs = dict(image_processor(pictures, return_tensors="pt", **whole_cells))
    processor = getattr(
        importlib.import_module(f"transformers.models.{kind}.processing_{kind}"), f"{PROCESSORS[kind]}Processor"
    )
    own = SimpleNamespace(image_processor=image_processor, image_token=token, boi_token=start, eoi_token=end)
    first, *rest = text.split(token)
    text = first + "".join(processor.replace_image_token(own, inputs, i) + after for i, after in enumerate(rest))
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    inputs.pop("num_soft_tokens_per_image", None)
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE_ID).int()}


def their_loss(model, inputs, examples):
    """The mean over the supervised tokens, with each example on its own."""
    total = 0
    for own, example in zip(inputs, examples, strict=True):
        log_p = model(**own).logits[0, :-1].log_softmax(dim=1).gather(1, own["input_ids"][0, 1:, None])
        total = total - log_p[example.supervised[1:]].sum()
    return total / sum(example.n_supervised for example in examples)
