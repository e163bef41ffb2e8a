"""The model families, one file each. `config.json` alone decides which one a checkpoint is: never its name."""

import inspect
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from minitune.batch import Batch
from minitune.errors import UserError
from minitune.io.files import read_json
from minitune.models.context import Cache
from minitune.models.decoder import Decoder
from minitune.models.families.deepseek import DeepSeekSpec
from minitune.models.families.falcon import FalconSpec
from minitune.models.families.gemma3 import Gemma3Spec
from minitune.models.families.gemma4 import Gemma4Spec
from minitune.models.families.gpt_oss import GptOssSpec
from minitune.models.families.llama import LlamaSpec
from minitune.models.families.ministral3 import Ministral3Spec
from minitune.models.families.multimodal import WRAPPERS, text_fields
from minitune.models.families.phi3 import Phi3Spec
from minitune.models.families.qwen3_5 import Qwen35Spec
from minitune.models.families.qwen3_moe import Qwen3MoeSpec
from minitune.models.families.qwen3_vl import Qwen3VLMoeSpec, Qwen3VLSpec
from minitune.models.families.smollm3 import SmolLM3Spec
from minitune.models.fields import Fields
from minitune.models.forks import BUILD_RULE, FORWARD_RULE, READ_RULE, explaining_mistakes, is_ours
from minitune.models.reward_model import ARCHITECTURE, RewardModel, with_reward_head
from minitune.models.spec import Spec
from minitune.ops.backend import Backend

FAMILIES: dict[str, type[Spec]] = {
    "llama": LlamaSpec,
    "mistral": LlamaSpec,
    "qwen2": LlamaSpec,
    "qwen3": LlamaSpec,
    "qwen3_moe": Qwen3MoeSpec,
    "qwen3_5_text": Qwen35Spec,
    "qwen3_5_moe_text": Qwen35Spec,
    "qwen3_vl_text": Qwen3VLSpec,
    "qwen3_vl_moe_text": Qwen3VLMoeSpec,
    "gemma3_text": Gemma3Spec,
    "gemma4_text": Gemma4Spec,
    "gemma4_unified_text": Gemma4Spec,
    "gpt_oss": GptOssSpec,
    "ministral3": Ministral3Spec,
    "phi3": Phi3Spec,
    "smollm3": SmolLM3Spec,
    "deepseek": DeepSeekSpec,
    "deepseek_v2": DeepSeekSpec,
    "deepseek_v3": DeepSeekSpec,
    "falcon": FalconSpec,
    "RefinedWeb": FalconSpec,
    "RefinedWebModel": FalconSpec,
}


def register_family(model_type: str, spec: type[Spec]) -> None:
    """From now on, in this process and its ranks, a `config.json` with this `model_type` is read by `spec`."""
    if not isinstance(model_type, str) or not (inspect.isclass(spec) and issubclass(spec, Spec)):
        raise UserError(
            "register_family takes config.json's model_type, and then a subclass of minitune.Spec (the class "
            f'itself), as in register_family("arcee", ArceeSpec). It was given {model_type!r} and {spec!r}.'
        )
    if spec.__abstractmethods__:
        missing = " and ".join(sorted(spec.__abstractmethods__))
        raise UserError(f"register_family: {spec.__name__} lacks {missing}. Define it, or subclass minitune.LlamaSpec.")
    FAMILIES[model_type] = spec


def read_spec(path: Path) -> Spec:
    fields = Fields(read_json(path), str(path))
    if any(str(name).endswith(ARCHITECTURE) for name in fields.get("architectures", list, [])):
        return with_reward_head(_read_text_model(fields.replacing(architectures=None)), fields, is_stored=True)
    return _read_text_model(fields)


def _read_text_model(fields: Fields) -> Spec:
    model_type = fields.get("model_type", str)
    if model_type in WRAPPERS and model_type not in FAMILIES:
        return replace(_read_family(text_fields(fields, WRAPPERS[model_type])), wrapper=fields)
    return _read_family(fields)


def _read_family(fields: Fields) -> Spec:
    model_type = fields.get("model_type", str)
    if model_type not in FAMILIES:
        raise UserError(
            f"{fields.where}: model_type is {model_type}, an architecture that minitune does not have. "
            f"Choose a model of one of these types: {', '.join(sorted({*FAMILIES, *WRAPPERS}, key=str.lower))}. "
            "Or, in Python, add it first with minitune.register_family."
        )
    architectures = fields.get("architectures", list, [])
    if architectures and not any(str(name).endswith("ForCausalLM") for name in architectures):
        raise fields.refuse("architectures", "a causal language model, or a reward model")

    family = FAMILIES[model_type]
    with explaining_mistakes(family, READ_RULE):
        spec = family.read(fields)
    if not isinstance(spec, family):
        raise UserError(f"{family.__name__}.read returned a {type(spec).__name__}. Make it return `cls(...)`.")
    return spec


def make_decoder(spec: Spec, dtype: torch.dtype, backend: Backend) -> Decoder:
    with explaining_mistakes(type(spec), BUILD_RULE):
        if spec.reward_head:
            return RewardModel(spec, dtype, backend)
        return (Decoder if is_ours(type(spec)) else ForkedDecoder)(spec, dtype, backend)


class ForkedDecoder(Decoder):
    """A model of a family that was registered from outside, in whose blocks a mistake gets a message."""

    def hidden_states(self, x: Tensor, batch: Batch, kv_cache: Cache | None = None) -> Tensor:
        with explaining_mistakes(type(self.spec), FORWARD_RULE):
            return super().hidden_states(x, batch, kv_cache)
