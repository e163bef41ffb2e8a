"""What a GGUF export is asked for. This imports nothing heavy, so a mistake is refused before any work."""

import importlib.util
from dataclasses import dataclass

from minitune.errors import UserError
from minitune.export.gguf.llama_cpp import HOW_TO_INSTALL, QUANTIZE, is_installed

OWN_TYPES = ("f32", "f16", "bf16", "q8_0")
# llama-quantize makes these from a 16-bit file.
K_QUANTS = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
OTHER_QUANTS = ("q3_k", "q4_k", "q5_k", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "iq4_xs", "mxfp4_moe")


@dataclass(frozen=True)
class Options:
    """The flags of `minitune export`."""

    file_type: str
    base: str
    overwrite: bool
    adapter: bool
    check: bool


def choose_type(asked: str | None, adapter: bool) -> str:
    """An adapter is small, so by default it is not rounded at all."""
    if importlib.util.find_spec("gguf") is None:
        raise UserError("--to: writing a .gguf file needs the gguf package. Run `pip install gguf`.")
    if asked is None:
        return "f32" if adapter else "q8_0"
    file_type = str(asked).lower()
    if file_type in OWN_TYPES:
        return file_type
    if file_type not in (*K_QUANTS, *OTHER_QUANTS):
        raise UserError(f"--type is {asked}. Choose from: {', '.join([*OWN_TYPES, *K_QUANTS, *OTHER_QUANTS])}.")
    if adapter:
        raise UserError(f"--type is {asked}, which is not for an adapter. Choose from: {', '.join(OWN_TYPES)}.")
    if not is_installed(QUANTIZE):
        raise UserError(
            f"--type {asked} needs {QUANTIZE}, which was not found. {HOW_TO_INSTALL}. Or pass --type q8_0, "
            "which minitune writes itself."
        )
    return file_type
