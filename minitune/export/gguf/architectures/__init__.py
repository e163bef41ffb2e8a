"""Which of llama.cpp's architectures a model is. base.py says what one must provide."""

from typing import Any

from minitune.errors import UserError
from minitune.export.gguf.architectures.base import Architecture
from minitune.export.gguf.architectures.deepseek import DeepSeek, DeepSeek2
from minitune.export.gguf.architectures.falcon import Falcon
from minitune.export.gguf.architectures.gemma import Gemma3, Gemma4
from minitune.export.gguf.architectures.gpt_oss import GptOss
from minitune.export.gguf.architectures.llama import Llama, Ministral3, SmolLM3
from minitune.export.gguf.architectures.phi3 import Phi3
from minitune.export.gguf.architectures.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen3VL, Qwen3VLMoe, Qwen35, Qwen35Moe
from minitune.models.families.deepseek import DeepSeekSpec
from minitune.models.families.falcon import FalconSpec
from minitune.models.families.gemma3 import Gemma3Spec
from minitune.models.families.gemma4 import Gemma4Spec
from minitune.models.families.gpt_oss import GptOssSpec
from minitune.models.families.llama import LlamaSpec
from minitune.models.families.ministral3 import Ministral3Spec
from minitune.models.families.phi3 import Phi3Spec
from minitune.models.families.qwen3_5 import Qwen35Spec
from minitune.models.families.qwen3_moe import Qwen3MoeSpec
from minitune.models.families.qwen3_vl import Qwen3VLMoeSpec, Qwen3VLSpec
from minitune.models.families.smollm3 import SmolLM3Spec
from minitune.models.spec import Spec

# By the spec's exact class, since a fork's subclass may compute anything.
ARCHITECTURES: dict[type[Spec], type[Architecture[Any]]] = {
    LlamaSpec: Llama,
    Ministral3Spec: Ministral3,
    SmolLM3Spec: SmolLM3,
    Qwen3MoeSpec: Qwen3Moe,
    Qwen35Spec: Qwen35,
    Qwen3VLSpec: Qwen3VL,
    Qwen3VLMoeSpec: Qwen3VLMoe,
    Gemma3Spec: Gemma3,
    Gemma4Spec: Gemma4,
    DeepSeekSpec: DeepSeek,
    FalconSpec: Falcon,
    Phi3Spec: Phi3,
    GptOssSpec: GptOss,
}


def find_architecture(spec: Spec, model_name: str) -> Architecture[Any]:
    if type(spec) not in ARCHITECTURES:
        raise UserError(
            f"{model_name} cannot be written as GGUF: its family, {type(spec).__name__}, is none that minitune "
            "knows llama.cpp to run. Export it to a folder, or add it to minitune/export/gguf/architectures."
        )
    return _class_for(spec)(spec, model_name)


def _class_for(spec: Spec) -> type[Architecture[Any]]:
    """Some of our families are several of llama.cpp's."""
    if type(spec) is LlamaSpec and spec.qk_norm:
        return Qwen3
    if type(spec) is LlamaSpec and spec.qkv_bias and not spec.output_bias:
        return Qwen2
    if type(spec) is Qwen35Spec and spec.has_experts:
        return Qwen35Moe
    if type(spec) is DeepSeekSpec and spec.latent:
        return DeepSeek2
    return ARCHITECTURES[type(spec)]
