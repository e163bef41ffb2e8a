"""Tiny models of the newer families. transformers builds and saves them, so they are spelled as real ones are."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from minitune.ops.nf4 import NF4Weight
from tests.support import reference
from tests.support.families import SIZES
from tests.support.tiny import write_config, write_model, write_tokenizer

SIZES = SIZES | {"pad_token_id": None, "bos_token_id": 300, "eos_token_id": 301}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}

SMOLLM3 = SIZES | {"model_type": "smollm3", "num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]}
QWEN3_MOE = SIZES | {"model_type": "qwen3_moe", "head_dim": 16, "norm_topk_prob": True}
QWEN3_MOE |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN3_5 = SIZES | {"model_type": "qwen3_5_text", "head_dim": 16, "num_hidden_layers": 3}
QWEN3_5 |= {"layer_types": [LINEAR, LINEAR, FULL], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5 |= {"linear_key_head_dim": 24, "linear_value_head_dim": 12}
QWEN3_5 |= {"rms_norm_eps": 1e-4}  # a first token's read can be nearly zero, and its norm would magnify rounding
QWEN3_5 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}}
QWEN3_5["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN3_5_MOE = QWEN3_5 | {"model_type": "qwen3_5_moe_text", "num_experts": 6, "num_experts_per_tok": 2}
QWEN3_5_MOE |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 24}
GEMMA3 = SIZES | {"model_type": "gemma3_text", "head_dim": 16, "query_pre_attn_scalar": 21, "sliding_window": 7}
GEMMA3 |= {"num_hidden_layers": 3, "sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "rope_theta": 900.0}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4 = SIZES | {"model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16, "sliding_window": 7}
GEMMA4 |= {"layer_types": [SLIDING, FULL], "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "pad_token_id": 329}
GEMMA4_E = GEMMA4 | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
GEMMA4_E |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "attention_k_eq_v": False}
GEMMA4_E |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 330}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 16}
GPT_OSS = SIZES | {"model_type": "gpt_oss", "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
GPT_OSS |= {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 7, "swiglu_limit": 2.0}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32, "beta_fast": 4.0, "beta_slow": 0.5}
GPT_OSS |= {"rope_scaling": YARN | {"truncate": False}, "rope_theta": 500.0}
MINISTRAL3 = SIZES | {"model_type": "ministral3", "head_dim": 16}
MINISTRAL3 |= {"rope_parameters": YARN | {"rope_theta": 500.0, "llama_4_scaling_beta": 0.3, "mscale": 1.0}}
MINISTRAL3["rope_parameters"] |= {"mscale_all_dim": 1.0}
PHI3 = SIZES | {"model_type": "phi3", "sliding_window": 7}
PHI4_MINI = SIZES | {"model_type": "phi3", "partial_rotary_factor": 0.75, "tie_word_embeddings": True}
PHI4_MINI |= {"original_max_position_embeddings": 44}
PHI4_MINI |= {"rope_scaling": {"type": "longrope", "short_factor": [1.1, 1.3, 2], "long_factor": [1.5, 4.0, 9.0]}}

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48},
    "gemma3": _TOWER | {"model_type": "siglip_vision_model", "image_size": 28, "patch_size": 14},
    "gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    "mistral3": _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14},
}
TOWERS["qwen3_5"] |= {"num_position_embeddings": 16, "patch_size": 2}
TOWERS["qwen3_5_moe"] = TOWERS["qwen3_5"]


def wrapped(model_type, text, **others):
    return {"model_type": model_type, "text_config": text, "vision_config": TOWERS[model_type], **others}


TEXT = {
    "smollm3": SMOLLM3,
    "smollm3 with a window": SMOLLM3
    | {"use_sliding_window": True, "sliding_window": 7, "no_rope_layers": None}
    | {"no_rope_layer_interval": 2},
    "qwen3-moe": QWEN3_MOE,
    "qwen3-moe, sparser": QWEN3_MOE
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    | {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 7},
    "qwen3.5": QWEN3_5,
    "qwen3.5, tied, ending in a DeltaNet": QWEN3_5
    | {"layer_types": [FULL, LINEAR, LINEAR], "tie_word_embeddings": True},
    "qwen3.5-moe": QWEN3_5_MOE,
    "gemma-3": GEMMA3,
    "gemma-4": GEMMA4,
    "gemma-4-e": GEMMA4_E,
    "gemma-4-moe": GEMMA4_MOE,
    "gpt-oss": GPT_OSS,
    "ministral-3": MINISTRAL3,
    "phi-3": PHI3,
    "phi-4-mini": PHI4_MINI,
}
MULTIMODAL = {
    "qwen3.5 with a tower": wrapped("qwen3_5", QWEN3_5),
    "qwen3.5-moe with a tower": wrapped("qwen3_5_moe", QWEN3_5_MOE),
    "gemma-3 with a tower": wrapped("gemma3", GEMMA3, mm_tokens_per_image=4),
    "gemma-4-e with a tower": wrapped("gemma4", GEMMA4_E),
    "gemma-4-moe with a tower": wrapped("gemma4", GEMMA4_MOE),
    "devstral": wrapped("mistral3", MINISTRAL3, tie_word_embeddings=False),
    "mistral-small": wrapped(
        "mistral3", SIZES | {"model_type": "mistral", "sliding_window": None}, tie_word_embeddings=False
    ),
}
VARIANTS = TEXT | MULTIMODAL
ONE_OF_EACH = ["smollm3", "qwen3-moe", "qwen3.5-moe", "gemma-3", "gemma-4-e", "gemma-4-moe", "gpt-oss"]
ONE_OF_EACH += ["ministral-3", "phi-4-mini"]


def auto_class(config):
    transformers = pytest.importorskip("transformers")
    return transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM


def write(folder, config, resaved=False, **saving):
    """Norms are off 1, and the delta rule's state fades slowly. `resaved` keeps transformers' config.json."""
    write_config(folder, config)
    settings = pytest.importorskip("transformers").AutoConfig.from_pretrained(folder)
    model = auto_class(config).from_config(settings, dtype=torch.float32)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):
            tensor.copy_(0.3 * noise - 4)
        elif tensor.ndim > 1:
            tensor.copy_(noise * 1.5 * tensor.shape[-1] ** -0.5)
        elif config["model_type"].startswith("gemma4") and re.search("[qk]_norm", name):  # its scores have no scale
            tensor.copy_(0.1 * noise + 0.6)
        else:
            tensor.add_(0.3 * noise)
    model.save_pretrained(folder, **saving)
    if not resaved:
        write_config(folder, config)
    return write_tokenizer(folder)


def write_for_16_bits(folder, config):
    """A model that does not magnify rounding, and needs no transformers. No choice or clamp can be tipped."""
    no_ties = {"num_experts_per_tok": 6, "top_k_experts": 6, "swiglu_limit": 30.0}
    write_model(folder, config | {key: value for key, value in no_ties.items() if key in config})

    def calmer(name, tensor):
        if name.endswith("A_log"):
            return tensor - 4
        if config["model_type"] in ("qwen3_5_text", "qwen3_5_moe_text", "gemma3_text") and "layernorm" in name:
            tensor = tensor - 1  # these scale by 1 + weight
        adds_to_the_residual = re.search(r"(o|out|down)_proj\.weight|post_(feedforward|per_layer)", name)
        return tensor / 4 if adds_to_the_residual or re.search(r"q_(norm|proj)\.weight", name) else tensor

    rewrite(folder, lambda tensors: {name: calmer(name, tensor) for name, tensor in tensors.items()})
    return folder


def rewrite(folder, change):
    """`change` takes the tensors, and returns the new ones."""
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(
        {name: x.contiguous() for name, x in change(tensors).items()}, folder / "model.safetensors", {"format": "pt"}
    )


def load(folder):
    config = json.loads((folder / "config.json").read_text())
    model, report = auto_class(config).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model.eval()


def view(model, name, of=lambda parameter: parameter.data):
    """Of the part of transformers' parameter that is our weight `name`."""
    if hasattr(model.config, "text_config"):
        name = re.sub(r"^model\.", "model.language_model.", name)
    expert = re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)_proj\.(weight|bias)", name)
    if not expert:
        return of(model.get_parameter(name))
    layer, number, part, kind = expert.groups()
    stack = f"{layer}.{'down' if part == 'down' else 'gate_up'}_proj{'_bias' * (kind == 'bias')}"
    matrix = of(model.get_parameter(stack))[int(number)]
    if model.config.model_type == "gpt_oss" and kind == "weight":
        return matrix.T
    return matrix.chunk(2)[part == "up"] if part in ("gate", "up") else matrix


def with_rounded_weights(ours, folder):
    """transformers' model, with dequantised weights wherever ours has NF4."""
    model = load(folder)
    for name, linear in ours.linears().items():
        if isinstance(linear.weight, NF4Weight):
            view(model, f"{name}.weight").copy_(reference.bitsandbytes_dequantize(linear.weight))
    return model


def run(ours, folder, examples):
    """Logits, and the loss with every gradient, under our names. Adapters are merged, as in `reference.run`."""
    model, loras = with_rounded_weights(ours, folder), ours.loras()
    for name, lora in loras.items():
        view(model, f"{name}.weight").add_((lora.alpha / len(lora.A) * lora.B @ lora.A).detach())
    loss = reference.mean_loss(model, examples)
    results = {"loss": loss.detach()}
    if ours.spec.balance_alpha:
        losses = [model(torch.from_numpy(e.tokens).long()[None], output_router_logits=True).aux_loss for e in examples]
        results["balance_loss"] = model.router_aux_loss_coef * torch.stack(losses).mean()
        loss = loss + results["balance_loss"]
    loss.backward()

    def gradient(name):
        return view(model, name, lambda parameter: parameter.grad)

    for name, lora in loras.items():
        scaled = lora.alpha / len(lora.A) * gradient(f"{name}.weight")
        results |= {f"{name}.lora.A": lora.B.T @ scaled, f"{name}.lora.B": scaled @ lora.A.T}
    results |= {name: gradient(name) for name, p in ours.named_parameters() if p.requires_grad and not loras}
    return reference.all_logits(model, examples), results
