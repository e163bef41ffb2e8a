"""Ollama's Modelfile: which GGUF to load, the system prompt, the stop tokens and the chat template.

Ollama's templates are in Go's language. Given none, it takes a stock one that looks like the file's Jinja, or else
sends the bare text. So we make one: sample chats are rendered with a mark for each message, and what lies between the
marks is what training put around messages. That covers plain chats, and not tools.
"""

import hashlib
import re
from pathlib import Path

from minitune.data.templates.template import Refusal
from minitune.errors import logger
from minitune.export.gguf.chat import ServedChat

NAME = "Modelfile"
MARK = "\ufdd0{}\ufdd1"  # these two characters are set aside for a program's own use
MARKS = re.compile("\ufdd0(system|user|assistant)\ufdd1")


def modelfile(gguf: Path, chat: ServedChat | None, stop_tokens: list[str], added_bos: str) -> str:
    """`added_bos` is what Ollama puts before every prompt by itself."""
    lines = [_from_line(gguf)]
    if chat is None:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    else:
        system = ".System"
        if chat.system and _can_be_quoted(chat.system):
            lines.append(f'SYSTEM """{chat.system}"""')
        elif chat.system:
            lines.append("# Quotes cannot hold this system prompt, so it is a string in the template.")
            system = f"(or .System {_go_string(chat.system)})"
        lines.append(f'TEMPLATE """{_go_template(chat, system, added_bos)}"""')
    lines += [f'PARAMETER stop "{token}"' for token in stop_tokens if token.isprintable() and '"' not in token]
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's own would change the answers that were scored
    text = "\n".join(lines) + "\n"
    return text + _last_line(text)


def place_for(gguf: Path) -> Path | None:
    """Beside the GGUF. Another model's Modelfile is never replaced, nor is one that somebody has written in."""
    for path in (gguf.with_name(NAME), gguf.with_name(f"{gguf.stem}.{NAME}")):
        if not path.exists() or _is_unedited_for(path, gguf):
            return path
    return None


def _is_unedited_for(path: Path, gguf: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    *body, last = text.splitlines(keepends=True) or [""]
    return body[:1] == [f"{_from_line(gguf)}\n"] and last == _last_line("".join(body))


def _from_line(gguf: Path) -> str:
    return f'FROM "./{gguf.name}"' if " " in gguf.name else f"FROM ./{gguf.name}"


def _last_line(text: str) -> str:
    checksum = hashlib.sha256(text.encode()).hexdigest()[:12]
    return f"# Written by minitune ({checksum}). An export replaces it only while it is unedited.\n"


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes. Three quotes would end the text, and Ollama drops what is not printable."""
    return '"""' not in text and all(character.isprintable() or character in "\n\t" for character in text)


def _go_template(chat: ServedChat, system: str, added_bos: str) -> str:
    """`system` is Go's expression for the system prompt."""
    alone = _between_marks(chat, "user")
    if alone is None:
        logger.warning("The chat template cannot be put in Ollama's form. Write the Modelfile's TEMPLATE yourself.")
        return "{{ .Prompt }}"
    start, generation_prompt = alone
    with_system = _between_marks(chat, "system", "user")  # with no turn for it, it goes before the first question
    before_system, after_system, generation_prompt_after_system = with_system or [start, "\n\n", generation_prompt]
    longer = _between_marks(chat, "user", "assistant", "user")
    _, after_question, after_answer, _ = longer or [start, generation_prompt, "\n", generation_prompt]

    # Some templates move the system prompt to the last turn, or number the turns.
    *opening, ending = with_system or alone
    roles = ["user", "assistant", "user", "assistant", "user"]
    if with_system:
        roles.insert(0, "system")
    if_turns_are_alike = [*opening, after_question, after_answer, after_question, after_answer, ending]
    if _between_marks(chat, *roles) != if_turns_are_alike:
        logger.warning(
            "In Ollama, only a chat's first turn is sure to be written as in training. llama.cpp has no such limit."
        )

    def text(literal: str) -> str:
        return "{{ " + _go_string(literal) + " }}"

    return "".join(
        [
            "{{ $system := " + system + " }}",
            "{{ if $system }}" + text(before_system.removeprefix(added_bos)) + "{{ $system }}" + text(after_system),
            "{{ else }}" + text(start.removeprefix(added_bos)) + "{{ end }}",
            "{{ range $i, $message := .Messages }}",
            "{{ $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{ if eq .Role "user" }}{{ .Content }}',
            "{{ if not $last }}" + text(after_question),
            "{{ else if $system }}" + text(generation_prompt_after_system),
            "{{ else }}" + text(generation_prompt) + "{{ end }}",
            '{{ else if eq .Role "assistant" }}{{ .Content }}',
            "{{ if not $last }}" + text(after_answer) + "{{ end }}",
            "{{ end }}{{ end }}",
        ]
    )


def _between_marks(chat: ServedChat, *roles: str) -> list[str] | None:
    """What the template writes before, between and after these messages. None unless it writes each once, in order."""
    try:
        parts = MARKS.split(chat.prompt([{"role": role, "content": MARK.format(role)} for role in roles]))
    except Refusal:
        return None
    return parts[::2] if tuple(parts[1::2]) == roles else None


def _go_string(text: str) -> str:
    """On one line, and with no quote inside it, so that it can end neither itself nor the Modelfile's quotes."""

    def escaped(character: str) -> str:
        if character == "\n":
            return "\\n"
        return character if character.isprintable() and character not in '"\\' else f"\\U{ord(character):08x}"

    return '"' + "".join(map(escaped, text)) + '"'
