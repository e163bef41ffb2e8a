"""A vision tower and its projector as llama.cpp takes them: in a second file, the `mmproj`."""

import math
import re
from dataclasses import replace
from functools import partial

import torch

from minitune.data.images.processors import QwenProcessor
from minitune.export.gguf.architectures.base import Rule, Settings, Table, plus_one
from minitune.export.gguf.tensors import LazyTensor, rules_in
from minitune.export.merge import Merger
from minitune.hardware import CPU
from minitune.models.vision import can_see, read_vision
from minitune.models.vision.block import Vision
from minitune.models.vision.gemma4 import BOUNDS, Gemma4Vision
from minitune.models.vision.qwen import QwenVision
from minitune.models.vision.siglip import Gemma3Vision, Idefics3Vision
from minitune.weights.image_features import ImageFeatures
from minitune.weights.key_mapping import dense
from minitune.weights.rounding import Weights
from minitune.weights.source import ModelSource

PROJECTORS = {Idefics3Vision: "idefics3", Gemma3Vision: "gemma3", QwenVision: "qwen3vl_merger", Gemma4Vision: "gemma4v"}
IN_BLOCK = re.compile(r".*\.(?:layers|blocks)\.([0-9]+)\.(?:self_attn\.|attn\.|mlp\.)?(\w+)(?:\.linear)?(\.\w+)")
IN_DEEPSTACK = re.compile(r".*\.deepstack_merger_list\.([0-9]+)\.(?:linear_)?(.*)")
# The parts of a block, by their last name here.
BLOCK = {
    **dict.fromkeys(["layer_norm1", "norm1", "input_layernorm"], "ln1"),
    **dict.fromkeys(["layer_norm2", "norm2", "pre_feedforward_layernorm"], "ln2"),
    **dict.fromkeys(["out_proj", "proj", "o_proj"], "attn_out"),
    **dict.fromkeys(["fc1", "linear_fc1", "up_proj"], "ffn_up"),
    **dict.fromkeys(["fc2", "linear_fc2", "down_proj"], "ffn_down"),
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv": "attn_qkv",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "gate_proj": "ffn_gate",
    "post_attention_layernorm": "attn_post_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
}
# Every other weight, by a part of its name. What follows that is kept.
OTHERS: Table = {
    # SigLIP
    "patch_embedding": "v.patch_embd",
    "position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    "modality_projection.proj": "mm.model.fc",
    "mm_input_projection_weight": "mm.input_projection.weight",
    "mm_soft_emb_norm": plus_one("mm.soft_emb_norm"),
    # Qwen
    "patch_embed.proj.weight": [
        Rule("v.patch_embd.weight", change=lambda weight: weight[:, :, 0]),
        Rule("v.patch_embd.weight.1", change=lambda weight: weight[:, :, 1]),
    ],
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    # Gemma 4
    "input_proj": Rule("v.patch_embd", change=lambda weight: _as_convolution(weight)),
    "position_embedding_table": "v.position_embd.weight",
    "std_bias": "v.std_bias",
    "std_scale": "v.std_scale",
    "embedding_projection": "mm.input_projection",
}


def has_mmproj(source: ModelSource) -> bool:
    wrapper = source.spec.wrapper
    if not (can_see(wrapper) and source.images and source.images.has_settings):
        return False
    return type(read_vision(wrapper, source.spec.hidden)) in PROJECTORS


def mmproj_tensors(merger: Merger) -> list[LazyTensor]:
    features = ImageFeatures(merger.source)

    def read(rule: Rule, weight: str) -> Weights:
        if weight in merger.slots:  # the tower was trained
            tuned, base = merger.unrounded(weight)
            return Weights(rule.apply(tuned), None if base is None else rule.apply(base))
        moved = rule.apply(dense(features.stored.read(weight, CPU)).float())
        return Weights(moved, moved)

    tensors = []
    for weight, slot in features.empty_tower().state_dict().items():
        for rule in _rules_for(weight, features.vision):
            tensors.append(LazyTensor(rule.name, rule.apply(slot).shape, [partial(read, rule, weight)]))
    return tensors


def _rules_for(weight: str, vision: Vision) -> list[Rule]:
    in_block = IN_BLOCK.fullmatch(weight)
    if in_block:
        number, part, suffix = in_block.groups()
        return [Rule(f"v.blk.{number}.{BLOCK[part]}{suffix}", change=torch.flatten if suffix[1:] in BOUNDS else None)]
    in_deepstack = IN_DEEPSTACK.fullmatch(weight)
    if in_deepstack and isinstance(vision, QwenVision):  # llama.cpp numbers those by their blocks
        return [Rule(f"v.deepstack.{vision.deepstack[int(in_deepstack[1])]}.{in_deepstack[2]}")]
    part = next(part for part in OTHERS if f".{part}." in f"{weight}.")
    return [replace(rule, name=rule.name + weight.rpartition(part)[2]) for rule in rules_in(OTHERS[part])]


def _as_convolution(weight: torch.Tensor) -> torch.Tensor:
    """[hidden, size x size x 3] -> [hidden, 3, size, size]."""
    size = math.isqrt(weight.shape[1] // 3)
    return weight.view(-1, size, size, 3).permute(0, 3, 1, 2)


def mmproj_settings(merger: Merger, tensors: list[LazyTensor]) -> Settings:
    features = ImageFeatures(merger.source)
    vision, processor = features.vision, features.table.processor
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    hidden, _, patch, _ = shapes["v.patch_embd.weight"]
    n_blocks = sum(name.endswith(".ln1.weight") for name in shapes)
    is_normalised = processor.settings.get("do_normalize", True)
    own: Settings = {
        "projection_dim": vision.width,
        "image_size": patch * math.isqrt(shapes["v.position_embd.weight"][-2]),
        "patch_size": patch,
        "embedding_length": hidden,
        "feed_forward_length": shapes["v.blk.0.ffn_up.weight"][0],
        "block_count": n_blocks,
        "attention.head_count": vision.heads,
        "attention.layer_norm_epsilon": vision.eps,
        "image_mean": [float(x) for x in processor.settings["image_mean"]] if is_normalised else [0.0] * 3,
        "image_std": [float(x) for x in processor.settings["image_std"]] if is_normalised else [1.0] * 3,
    }
    if isinstance(vision, Idefics3Vision):
        own["preproc_image_size"] = processor.settings["size"]["longest_edge"]
    if isinstance(vision, Idefics3Vision | Gemma3Vision):
        own["projector.scale_factor"] = vision.square
    elif isinstance(vision, QwenVision):
        own["spatial_merge_size"] = vision.square
        own["is_deepstack_layers"] = [number in vision.deepstack for number in range(n_blocks)]
    return {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": PROJECTORS[type(vision)],
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in own.items()},
    }


def size_options(source: ModelSource) -> list[str]:
    """llama.cpp has its own bounds on an image's tokens, unless it is given those of training."""
    processor = ImageFeatures(source).table.processor
    if isinstance(processor, QwenProcessor):
        least, most = (max(1, area // processor.cell**2) for area in processor.areas)
    elif "max_soft_tokens" in processor.settings:
        least = most = processor.settings["max_soft_tokens"]
    else:
        return []
    return ["--image-min-tokens", str(least), "--image-max-tokens", str(most)]
