"""The model families. `config.json` alone decides which one a checkpoint is: never its name."""

from pathlib import Path

from minitune.errors import UserError
from minitune.io.files import read_json
from minitune.models.families.deepseek import DeepSeekSpec
from minitune.models.families.falcon import FalconSpec
from minitune.models.families.llama import LlamaSpec
from minitune.models.spec import Fields, Spec

FAMILIES: dict[str, type[Spec]] = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], LlamaSpec),
    **dict.fromkeys(["deepseek", "deepseek_v2", "deepseek_v3"], DeepSeekSpec),
    **dict.fromkeys(["falcon", "RefinedWeb", "RefinedWebModel"], FalconSpec),
}


def read_spec(path: Path) -> Spec:
    fields = Fields(read_json(path), str(path))
    model_type = fields.get("model_type", str)
    if model_type not in FAMILIES:
        raise UserError(
            f"{path}: model_type is {model_type}, an architecture that minitune does not have. "
            f"Choose a model of one of these types: {', '.join(FAMILIES)}."
        )
    architectures = fields.get("architectures", list, [])
    if architectures and not any(str(name).endswith("ForCausalLM") for name in architectures):
        raise fields.refuse("architectures", "a causal language model")
    return FAMILIES[model_type].read(fields)
