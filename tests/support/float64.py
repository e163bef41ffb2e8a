"""Models in float64, written from their papers, for where transformers has none or is known to differ.

One example, one token and one head at a time wherever that is plainer. `w` maps checkpoint names to tensors.
"""

import json
import math

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from minitune.ops.nf4 import NF4Weight
from tests.support.reference import bitsandbytes_dequantize


def linear(w, name, x):
    y = x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)
    return y + w["lora scale"] * x @ w[f"{name}.lora.A"].T @ w[f"{name}.lora.B"].T if f"{name}.lora.A" in w else y


def rms(w, name, x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * w[f"{name}.weight"]


def causal(scores, v):
    """scores: [heads, tokens, tokens], v: [tokens, heads, width]."""
    future = torch.ones(len(v), len(v)).triu(1).bool()
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -math.inf).softmax(-1), v).flatten(1)


def falcon_rw(c, w, tokens):
    """Press et al.'s ALiBi, scaled with the scores as Falcon does it."""

    def slopes(n):
        if n & (n - 1) == 0:
            return [2 ** (-8 * (i + 1) / n) for i in range(n)]
        below = 2 ** int(math.log2(n))
        return slopes(below) + slopes(2 * below)[0::2][: n - below]

    def norm(name, x):
        return F.layer_norm(x, x.shape[1:], w[f"{name}.weight"], w[f"{name}.bias"], 1e-5)

    heads, x = c["num_attention_heads"], w["transformer.word_embeddings.weight"][tokens]
    at = torch.arange(len(tokens))
    penalty = torch.tensor(slopes(heads), dtype=torch.float64)[:, None, None] * (at[:, None] - at)
    for p in (f"transformer.h.{i}." for i in range(c["num_hidden_layers"])):
        qkv = linear(w, p + "self_attention.query_key_value", norm(p + "input_layernorm", x))
        q, k, v = qkv.view(len(x), heads, 3, -1).unbind(2)
        scores = (torch.einsum("qhd,khd->hqk", q, k) - penalty) / math.sqrt(q.shape[2])
        x = x + linear(w, p + "self_attention.dense", causal(scores, v))
        wide = linear(w, p + "mlp.dense_h_to_4h", norm(p + "post_attention_layernorm", x))
        x = x + linear(w, p + "mlp.dense_4h_to_h", wide * (1 + torch.erf(wide / math.sqrt(2))) / 2)
    return norm("transformer.ln_f", x) @ w["transformer.word_embeddings.weight"].T, 0


def turn(pairs, theta):
    """pairs: complex [tokens, heads, width / 2]."""
    frequencies = theta ** -(torch.arange(pairs.shape[2], dtype=torch.float64) / pairs.shape[2])
    return torch.view_as_real(pairs * torch.exp(1j * torch.arange(len(pairs))[:, None, None] * frequencies)).flatten(2)


def deepseek_attention(c, w, p, x):
    heads, theta = c["num_attention_heads"], c.get("rope_theta", 10000.0)
    assert not c.get("rope_scaling") and not c.get("q_lora_rank")
    q = linear(w, p + "q_proj", x).view(len(x), heads, -1)
    if c["model_type"] == "deepseek":
        k, v = (linear(w, p + name, x).view(len(x), heads, -1) for name in ("k_proj", "v_proj"))
        q, k = (turn(torch.complex(*y.chunk(2, -1)), theta) for y in (q, k))
    else:
        plain, rank = c["qk_nope_head_dim"], c["kv_lora_rank"]
        down = linear(w, p + "kv_a_proj_with_mqa", x)
        up = linear(w, p + "kv_b_proj", rms(w, p + "kv_a_layernorm", down[:, :rank], 1e-6)).view(len(x), heads, -1)
        q_r, k_r = (
            turn(torch.complex(y[..., 0::2], y[..., 1::2]), theta) for y in (q[..., plain:], down[:, None, rank:])
        )
        q, k = torch.cat([q[..., :plain], q_r], -1), torch.cat([up[..., :plain], k_r.repeat(1, heads, 1)], -1)
        v = up[..., plain:]
    return linear(w, p + "o_proj", causal(torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[2]), v))


def mlp(w, p, x):
    return linear(w, p + "down_proj", F.silu(linear(w, p + "gate_proj", x)) * linear(w, p + "up_proj", x))


def best(values, k, among=None):
    return sorted(range(len(values)) if among is None else among, key=lambda i: -values[i])[:k]


def experts(c, w, p, x):
    n, k, v3 = c["n_routed_experts"], c["num_experts_per_tok"], c["model_type"] == "deepseek_v3"
    outputs, f, mean_scores = [], torch.zeros(n, dtype=torch.float64), 0
    for u in x:
        s = (w[p + "gate.weight"] @ u).sigmoid() if v3 else (w[p + "gate.weight"] @ u).softmax(0)
        merit, allowed = (s + w.get(p + "gate.e_score_correction_bias", 0)).tolist(), None
        if v3 or c.get("topk_method") == "group_limited_greedy":
            groups = torch.arange(n).view(c["n_group"], -1).tolist()
            group_merit = [sum(merit[i] for i in best(merit, 2 if v3 else 1, group)) for group in groups]
            allowed = [i for g in best(group_merit, c["topk_group"]) for i in groups[g]]
        chosen = best(merit, k, allowed)
        gates = s[chosen] / s[chosen].sum() if c["norm_topk_prob"] else s[chosen]
        gates = gates * c.get("routed_scaling_factor", 1)
        routed = sum(gate * mlp(w, f"{p}experts.{i}.", u) for gate, i in zip(gates, chosen, strict=True))
        outputs.append(routed + (mlp(w, p + "shared_experts.", u) if c["n_shared_experts"] else 0))
        f[best(s.tolist(), k) if v3 else chosen] += n / (k * len(x))
        mean_scores = mean_scores + s / s.sum() / len(x)
    return torch.stack(outputs), c.get("aux_loss_alpha", 0) * (f @ mean_scores)


def deepseek(c, w, tokens):
    x, balance, eps = w["model.embed_tokens.weight"][tokens], 0, c["rms_norm_eps"]
    for i in range(c["num_hidden_layers"]):
        p = f"model.layers.{i}."
        x = x + deepseek_attention(c, w, p + "self_attn.", rms(w, p + "input_layernorm", x, eps))
        normed = rms(w, p + "post_attention_layernorm", x, eps)
        sparse = i >= c["first_k_dense_replace"] and i % c.get("moe_layer_freq", 1) == 0
        y, loss = experts(c, w, p + "mlp.", normed) if sparse else (mlp(w, p + "mlp.", normed), 0)
        x, balance = x + y, balance + loss
    return rms(w, "model.norm", x, eps) @ w["lm_head.weight"].T, balance


def run(ours, folder, examples):
    """Logits, and the losses with every gradient, for the weights in `folder` and the adapters of `ours`."""
    c, w = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    w |= {
        f"{n}.weight": bitsandbytes_dequantize(m.weight)
        for n, m in ours.linears().items()
        if isinstance(m.weight, NF4Weight)
    }
    w |= {name: p for name, p in ours.named_parameters() if ".lora." in name}
    trained = [name for name, p in ours.named_parameters() if p.requires_grad]
    w = {name: x.detach().double().requires_grad_(name in trained) for name, x in w.items()} | {"lora scale": 12 / 4}

    all_logits, loss, balance = [], 0, torch.zeros((), dtype=torch.float64)
    for example in examples:
        tokens, supervised = torch.from_numpy(example.tokens).long(), torch.from_numpy(example.supervised)
        logits, example_balance = (falcon_rw if c["model_type"] == "falcon" else deepseek)(c, w, tokens)
        loss = loss + F.cross_entropy(logits[:-1], tokens[1:], reduction="none")[supervised[1:]].sum()
        balance = balance + example_balance / len(examples)
        all_logits.append(logits[:-1])
    loss = loss / sum(example.n_supervised for example in examples)
    gradients = torch.autograd.grad(loss + balance, [w[name] for name in trained], materialize_grads=True)
    losses = {"loss": loss} | ({"balance_loss": balance} if c.get("aux_loss_alpha") else {})
    return torch.cat(all_logits), losses | dict(zip(trained, gradients, strict=True))
