"""Fine-tune language models in pure PyTorch. `train.py` gives the order to read the code in.

    run = minitune.train("job.yaml", "train.lr=1e-4")
    print(minitune.load(run).generate("Hello"))

These few names are the Python API, and docs/python.md describes them. torch is imported when one is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from minitune.errors import RunError, UserError

if TYPE_CHECKING:
    from minitune.api import Objective, load, train

__version__ = "0.1.0"
__all__ = ["Objective", "RunError", "UserError", "load", "train"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'minitune' has no attribute {name!r}")
    return getattr(importlib.import_module("minitune.api"), name)
