"""PEFT's format: the names of an adapter's tensors, and the patterns in `adapter_config.json`."""

import json
import re
from collections.abc import Iterable

from minitune.errors import UserError
from minitune.models.fields import Fields
from minitune.weights.key_mapping import text_name

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
PEFT_PREFIX = "base_model.model."
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, PEFT keeps the rows themselves here
# In the metadata of its tensors' file: its base's identity, and the model.quantize that it learned beside.
BASE = "minitune_base"
QUANTIZE = "minitune_quantize"
EDITED = "minitune_edited"  # in adapter_config.json: the ops whose reference code was changed for training, if any

# PEFT wraps a module to adapt it, to train a copy of it or to train some of its rows. Its weights' names then say so.
WRAPPER = re.compile(r"(\.token_adapter)?\.base_layer(?=\.)|\.modules_to_save(\.default)?(?=\.)")
UNTRAINED_ORIGINAL = ".original_module."  # of a trained copy
LORA_TENSOR = re.compile(r"\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?$")
MOST_REPEATS = 4  # in a pattern


def our_name(key: str) -> str:
    """`base_model.model.lm_head.lora_A.weight` -> `lm_head.lora.A`."""
    name = text_name(WRAPPER.sub("", key.removeprefix(PEFT_PREFIX)))
    name = LORA_TENSOR.sub(r".lora_\1", name)
    return name.replace(".lora_", ".lora.", 1)


def layer_of(key: str) -> str:
    """`base_model.model.lm_head.lora_A.weight` -> `lm_head`, as the key has it."""
    return LORA_TENSOR.sub("", key.removeprefix(PEFT_PREFIX))


def peft_name(layer: str, part: str, is_embedding: bool) -> str:
    """Of one `part` of a layer's adapter: A, B, or whatever else DoRA or an edited LoRA has."""
    if part not in ("A", "B"):
        return f"{layer}.lora_{part}"
    return f"{layer}.lora_embedding_{part}" if is_embedding else f"{layer}.lora_{part}.weight"


def keys_by_our_name(keys: Iterable[str]) -> dict[str, str]:
    """A trained copy may be stored twice. PEFT loads the one without `.modules_to_save` in its name."""
    kept = [key for key in keys if UNTRAINED_ORIGINAL not in key]
    kept.sort(key=lambda key: ".modules_to_save." not in key)  # of two with one name, the later wins
    return {our_name(key): key for key in kept}


class LayerPatterns:
    """`rank_pattern` or `alpha_pattern`: a value for each layer whose name ends in a match of a regular expression."""

    def __init__(self, config: Fields, key: str) -> None:
        self.fields = Fields(config.get(key, dict, {}), f"{config.where}: {key}")
        self.expressions = {pattern: self._compile(pattern) for pattern in self.fields.values}

    def first_match(self, layer: str) -> str | None:
        return next((pattern for pattern, expression in self.expressions.items() if expression.fullmatch(layer)), None)

    def _compile(self, pattern: str) -> re.Pattern[str]:
        # Adapters are downloaded, and repeats of repeats can take for ever to match.
        n_repeats = len(re.findall(r"[*+{]|(?<!\()\?|\([^()]*\|", pattern))
        if n_repeats > MOST_REPEATS or re.search(r"\)[*+{]", pattern):
            raise self._fault(pattern, f"repeats a group, or has more than {MOST_REPEATS} repeats and choices")
        try:
            return re.compile(rf"(.*\.)?({pattern})")
        except (re.error, RecursionError, OverflowError):
            raise self._fault(pattern, "is not a regular expression") from None

    def _fault(self, pattern: str, problem: str) -> UserError:
        return UserError(f"{self.fields.where}: {json.dumps(pattern[:200])} {problem}. Write the layers' names out.")
