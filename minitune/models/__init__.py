"""The model families. `config.json` alone decides which one a checkpoint is: never its name."""

from pathlib import Path

from minitune.errors import UserError
from minitune.files import read_json
from minitune.models.llama import LlamaSpec
from minitune.models.spec import Fields, Spec

FAMILIES = {"llama": LlamaSpec}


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
    if fields.get("quantization_config", dict, {}):
        raise UserError(
            f"{path}: the weights are stored quantised, which is not supported yet. "
            "Name the original model, and set model.quantize=nf4."
        )
    return FAMILIES[model_type].read(fields)
