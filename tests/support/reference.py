"""The right answers: transformers, PEFT and bitsandbytes, one unpadded example at a time."""

import re

import pytest
import torch
import torch.nn.functional as F

from minitune.ops.nf4 import NF4Weight


def load(folder):
    transformers = pytest.importorskip("transformers")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def bitsandbytes_dequantize(weight):
    """What bitsandbytes makes of our bytes."""
    functional = pytest.importorskip("bitsandbytes.functional")
    parts = type(weight.parts)(*(part.cpu() for part in weight.parts))
    nested = functional.QuantState(parts.group_scales, code=parts.scale_levels, blocksize=256, dtype=torch.float32)
    # As one row: on some CPUs its kernel assumes that no block straddles two rows.
    flat = torch.Size([1, weight.shape.numel()])
    state = functional.QuantState(
        parts.scale_codes, flat, parts.levels, 64, "nf4", torch.float32, parts.offset[0], nested
    )
    return functional.dequantize_4bit(parts.packed[:, None], state).view(weight.shape)


def base_of(ours, folder):
    """transformers' model, with dequantised weights wherever ours has NF4."""
    model = load(folder)
    for name, linear in ours.linears().items():
        if isinstance(linear.weight, NF4Weight):
            model.get_submodule(name).weight.data = bitsandbytes_dequantize(linear.weight)
    return model


def with_adapter(base, folder):
    model = pytest.importorskip("peft").PeftModel.from_pretrained(base, folder, is_trainable=True)
    return model.eval()


def all_logits(model, examples):
    with torch.no_grad():
        return torch.cat([model(torch.from_numpy(e.tokens).long()[None]).logits[0, :-1] for e in examples])


def mean_loss(model, examples):
    total = 0
    for example in examples:
        tokens, supervised = torch.from_numpy(example.tokens).long(), torch.from_numpy(example.supervised)
        losses = F.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        total += losses[supervised[1:]].sum()
    return total / sum(example.n_supervised for example in examples)


def our_name(name):
    name = name.removeprefix("base_model.model.").replace(".modules_to_save.default", "")
    return name.replace("lora_A.default.weight", "lora.A").replace("lora_B.default.weight", "lora.B")


def loss_and_gradients(model, examples):
    model.zero_grad()
    loss = mean_loss(model, examples)
    loss.backward()
    return {"loss": loss.detach()} | {our_name(name): p.grad for name, p in model.named_parameters() if p.requires_grad}


def _slot(model, name):
    """The parameter and the part of it that has a checkpoint's name. transformers stacks a layer's experts."""
    if not (match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)):
        return model.get_parameter(name), ...
    stack = model.get_parameter(f"{match[1]}.{'down_proj' if match[3] == 'down' else 'gate_up_proj'}")
    half = stack.shape[1] // 2
    return stack, (int(match[2]), {"gate": slice(half), "up": slice(half, None), "down": slice(None)}[match[3]])


def run(ours, folder, examples):
    """Logits, and the loss with every gradient, under our names.

    Adapters are merged into transformers' weights, W + scale B A, and the chain rule gives their gradients.
    """
    model, adapters = load(folder), {}
    for name, linear in ours.linears().items():
        if linear.lora is not None:
            a, b = adapters[name] = linear.lora.A.detach(), linear.lora.B.detach()
            parameter, part = _slot(model, f"{name}.weight")
            parameter.data[part] = bitsandbytes_dequantize(linear.weight) + linear.lora.alpha / len(a) * b @ a

    def gradient(name):
        parameter, part = _slot(model, name)
        return parameter.grad[part]

    results = {"loss": loss_and_gradients(model, examples)["loss"]}
    for name, (a, b) in adapters.items():
        scaled = ours.get_submodule(name).lora.alpha / len(a) * gradient(f"{name}.weight")
        results |= {f"{name}.lora.A": b.T @ scaled, f"{name}.lora.B": scaled @ a.T}
    results |= {name: gradient(name) for name, p in ours.named_parameters() if p.requires_grad and not adapters}
    return all_logits(model, examples), results
