"""Vision towers, which turn an image into embeddings for the decoder. A run on text uses none of this.

block.py       what the towers share
siglip.py      SmolVLM's and Gemma 3's
qwen.py        Qwen3-VL's and Qwen3.5's
gemma4.py      Gemma 4's
placing.py     what the decoder does with their features
"""

import re

from minitune.errors import UserError
from minitune.models.fields import Fields
from minitune.models.vision.block import Vision
from minitune.models.vision.gemma4 import Gemma4Vision, UnifiedVision
from minitune.models.vision.qwen import QwenVision
from minitune.models.vision.siglip import Gemma3Vision, Idefics3Vision

# The name of a weight in a tower or a projector.
TOWER = re.compile(r"(model\.)?(visual|vision_(tower|model|embedder)|embed_vision|multi_modal_projector|connector)\.")
TOWERS: dict[str, type[Vision]] = {
    "idefics3": Idefics3Vision,
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], QwenVision),
    "gemma3": Gemma3Vision,
    "gemma4": Gemma4Vision,
    "gemma4_unified": UnifiedVision,
}


def can_see(wrapper: Fields | None) -> bool:
    return wrapper is not None and wrapper.values["model_type"] in TOWERS and bool(wrapper.values.get("vision_config"))


def read_vision(wrapper: Fields | None, width: int) -> Vision:
    """`wrapper` is the whole of config.json, and `width` the decoder's."""
    if wrapper is None or not can_see(wrapper):
        raise UserError(f"this model has no vision tower that minitune knows. Choose one of: {', '.join(TOWERS)}.")
    return TOWERS[wrapper.values["model_type"]](wrapper, width)
