"""Checkpoints that hold a text model beside towers for images or sound.

Its settings are the config's `text_config`, and minitune/weights/key_mapping.py finds its tensors. For images, see
../vision/. An export carries the towers that were not trained through as they are.
"""

from typing import NamedTuple

from minitune.models.fields import Fields


class Wrapper(NamedTuple):
    """A multimodal `model_type`."""

    text_types: tuple[str, ...]  # what its text model may be. The first is the default.
    architecture: str
    prefix: str = "model.language_model."  # of the text model's weights, in transformers


WRAPPERS = {
    "qwen3_5": Wrapper(("qwen3_5_text",), "Qwen3_5ForConditionalGeneration"),
    "qwen3_5_moe": Wrapper(("qwen3_5_moe_text",), "Qwen3_5MoeForConditionalGeneration"),
    "qwen3_vl": Wrapper(("qwen3_vl_text",), "Qwen3VLForConditionalGeneration"),
    "qwen3_vl_moe": Wrapper(("qwen3_vl_moe_text",), "Qwen3VLMoeForConditionalGeneration"),
    "idefics3": Wrapper(("llama",), "Idefics3ForConditionalGeneration", "model.text_model."),
    "gemma3": Wrapper(("gemma3_text",), "Gemma3ForConditionalGeneration"),
    "gemma4": Wrapper(("gemma4_text",), "Gemma4ForConditionalGeneration"),
    "gemma4_unified": Wrapper(("gemma4_unified_text",), "Gemma4UnifiedForConditionalGeneration"),
    "mistral3": Wrapper(("mistral", "ministral3"), "Mistral3ForConditionalGeneration"),
}


def text_fields(fields: Fields, wrapper: Wrapper) -> Fields:
    """The config that the text model would have on its own."""
    architectures = fields.get("architectures", list, [wrapper.architecture])
    if not any(str(name).endswith(("ForConditionalGeneration", "ForCausalLM")) for name in architectures):
        raise fields.refuse("architectures", wrapper.architecture)
    fields.get("text_config", dict)  # it must be there
    text = fields.section("text_config").with_defaults(model_type=wrapper.text_types[0])
    text.require("model_type", *wrapper.text_types)
    if "tie_word_embeddings" in fields.values:  # the head is the wrapper's
        text = text.replacing(tie_word_embeddings=fields.values["tie_word_embeddings"])
    return text.replacing(architectures=None)
