"""Fine-tune language models in pure PyTorch. `train.py` gives the order to read the code in.

    run = minitune.train("job.yaml", "train.lr=1e-4")
    print(minitune.load(run).generate("Hello"))

The names below are the Python API, and docs/python.md describes them. torch is imported when one is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from minitune.errors import RunError as RunError
from minitune.errors import UserError as UserError

if TYPE_CHECKING:
    from minitune.api import *  # noqa: F403

__version__ = "0.1.0"

_TO_RUN = ["train", "load", "Model", "UserError", "RunError"]
_FOR_LOOPS = ["Trainer", "Schedule", "scorer"]
_FOR_AGENTS = ["EndEpisode", "tool_schema"]
_FOR_OBJECTIVES = ["Objective", "Batch", "Decoder", "Example", "Policy"]
_FOR_OPTIMIZERS = ["Parameters", "TrainConfig"]
_FOR_LAYERS = ["Linear", "LoRA", "RMSNorm", "Backend", "project", "attention", "rope"]
_FOR_FAMILIES = ["register_family", "Spec", "LlamaSpec", "Fields", "Rotary", "ModuleNames"]
_FOR_BLOCKS = ["Block", "Attention", "MLP", "Context", "BlockOutput", "RoutedExperts"]
__all__ = _TO_RUN + _FOR_LOOPS + _FOR_AGENTS + _FOR_OBJECTIVES + _FOR_OPTIMIZERS
__all__ += _FOR_LAYERS + _FOR_FAMILIES + _FOR_BLOCKS


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'minitune' has no attribute {name!r}")
    return getattr(importlib.import_module("minitune.api"), name)
