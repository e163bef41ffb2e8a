"""Checking an mmproj by running it: llama.cpp answers a question about a picture, and we score that answer too.

llama.cpp scales and frames a picture by code of its own, so some difference is no fault of the file.
"""

from pathlib import Path
from typing import Any

import numpy as np

from minitune.batch import Example
from minitune.data.images.files import as_data_url
from minitune.data.images.table import ImageTable
from minitune.data.prompts import Prompts
from minitune.errors import logger
from minitune.export.gguf.check import ANOTHER_MODEL, N_LIKELIEST, agreement
from minitune.export.gguf.llama_cpp import ServerError, serving
from minitune.export.gguf.mmproj import size_options
from minitune.export.gguf.streamed import log_probabilities
from minitune.export.merge import Merger

QUESTION = "Describe the picture."
N_TOKENS = 16


def check_mmproj(model: Path, mmproj: Path, merger: Merger, prompts: Prompts) -> None:
    table = prompts.encoder.images
    assert table is not None
    what = "one of the run's pictures" if table.numbered else "a made-up picture"
    image = {"type": "image_url", "image_url": {"url": as_data_url(_picture(table))}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
    question = prompts.question(messages)  # which adds data.system, as the file's template does

    options = ["--mmproj", str(mmproj), "--no-mmproj-offload", *size_options(merger.source)]
    try:
        with serving(model, 2 * len(question.tokens) + 512, [*options, "--ubatch-size", "2048"]) as server:
            theirs = server.answer(messages, N_TOKENS, N_LIKELIEST)
    except (ServerError, KeyError, TypeError) as error:
        logger.warning(f"warning: the mmproj is NOT checked, because llama-server could not run it ({error}).")
        return

    tokens = np.array(question.tokens + theirs.tokens)
    (ours,) = log_probabilities(merger, [Example(tokens, np.arange(len(tokens)) >= len(question.tokens))])
    found = agreement(ours, theirs.likeliest)
    logger.info(f"With the mmproj, on {what}: {found}.")
    if theirs.n_prompt_tokens != len(question.tokens):
        logger.warning(
            f"llama.cpp makes {theirs.n_prompt_tokens:,} tokens of that prompt, and training {len(question.tokens):,}: "
            "it scales or frames a picture otherwise."
        )
    if found.divergence >= ANOTHER_MODEL:
        logger.warning("warning: answers about pictures will differ there. Try some, or serve a merged folder.")


def _picture(table: ImageTable) -> Any:
    import PIL.Image

    if table.numbered:
        return table.numbered[0].open()
    shades = PIL.Image.linear_gradient("L")
    return PIL.Image.merge("RGB", [shades, shades.rotate(90), PIL.Image.radial_gradient("L")])
