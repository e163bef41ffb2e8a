"""What `minitune generate` prints for an agent: each of its calls with its result, and then its answer."""

import json
from typing import Any

from minitune.data.messages import Message
from minitune.errors import logger, printable
from minitune.scorers.transcript import Transcript

LIMITS = {"max_tokens": "--max-tokens", "max_turns": "grpo.max_turns", "max_episode_tokens": "grpo.max_episode_tokens"}


def show_episode(episode: Transcript, label: str) -> None:
    """The answer alone goes to stdout."""
    steps = episode.messages[:-1] if episode.messages[-1]["role"] == "assistant" else episode.messages
    for message in steps:
        logger.info(printable(f"[{message['role']}] {_text_of(message)}"))
    print(label + printable(episode.answer), flush=True)
    if episode.ending in LIMITS:
        logger.warning(f"(the episode was cut off: see {LIMITS[episode.ending]})")


def told_of(episode: Transcript) -> dict[str, Any]:
    """For a row of `--file`."""
    stopped = episode.ending != "max_tokens"
    return {"answer": episode.answer, "messages": episode.messages, "ending": episode.ending, "stopped": stopped}


def _text_of(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    written = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
    return " ".join([message["content"], *written]).strip()
