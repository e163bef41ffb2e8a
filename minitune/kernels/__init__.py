"""In a checkout, makes the top-level `kernels/` folder importable as `minitune.kernels`.

That folder must not have an `__init__.py`: it would hide the `kernels` package that transformers needs.
The wheel puts the kernels here and leaves this pointer out.
"""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[2] / "kernels")]
