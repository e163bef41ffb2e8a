"""An export's README.md. It may be published, so it names no path of this machine, and quotes what users wrote."""

import re
from pathlib import Path

import yaml

from minitune import __version__
from minitune.data.prompts import Prompts
from minitune.store.origin import Origin

HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?")


def model_card(origin: Origin, prompts: Prompts, stops: list[int], base: str) -> str:
    source = origin.source
    data = source.config.data
    name = (origin.base or source.config).model.name
    is_reward_model = source.spec.reward_head is not None
    task = "text-classification" if is_reward_model else "text-generation"
    front = {"library_name": "transformers", "pipeline_tag": task}
    if HUB_ID.fullmatch(name) and not name.startswith(".") and not Path(name).is_dir():
        front["base_model"] = name
    else:
        name = Path(name).name

    method = f", by {source.method}" if origin.base else ""
    facts = [f"Made by minitune {__version__} from {as_code(name)}{method}."]
    if source.nf4:
        facts.append(f"Merged into the {'dequantised 4-bit' if base == 'trained' else 'original'} base.")
    facts.append("Use its chat template." if prompts.has_template else "It has no chat template: give it plain text.")
    if prompts.variables:
        facts.append(f"Its template's variables are {as_code(repr(prompts.variables))} by default, as in training.")
    if data.system:
        facts.append(f"Trained with the system prompt {as_code(repr(data.system))}.")
    if data.prompt:
        facts.append(f"Trained on prompts of the form {as_code(repr(data.prompt))}.")
    stop_tokens = ", ".join(as_code(source.tokenizer.decode([i])) for i in stops)
    facts.append("It is a reward model." if is_reward_model else f"It stops at {stop_tokens or 'no token'}.")
    facts.append("The licence of the base model applies.")

    listed = "".join(f"- {fact}\n" for fact in facts)
    return f"---\n{yaml.safe_dump(front)}---\n\n# A model from {as_code(name)}\n\n{listed}"


def as_code(text: str) -> str:
    """A Markdown code span that the text cannot end: it is on one line, between more backticks than it has in a row."""
    line = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    longest_run = max((len(run) for run in re.findall("`+", line)), default=0)
    fence = "`" * (longest_run + 1)
    padding = " " if longest_run or not line else ""  # Markdown takes one space off each end
    return fence + padding + line + padding + fence
