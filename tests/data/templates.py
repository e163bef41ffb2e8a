"""Chats, and small templates with the habits of well-known ones."""

import re

from minitune.config import DataConfig
from minitune.data.encoder import Encoder, Rendered
from minitune.data.messages import Chat
from minitune.data.notes import Notes
from tests.data.helpers import ANSWERS, reader_for
from tests.support import real

NEWER = ["gemma-3", "gemma-4-31b", "gemma-4-e", "gpt-oss", "hermes-3-tool-use", "ministral-3-reasoning"]
NEWER += ["mistral-nemo", "phi-4", "qwen3-instruct-2507", "qwen3-thinking-2507", "qwen3.5-nothink", "qwen3.5-think"]
NEWER += ["qwq", "smollm3"]
STOCK = [*ANSWERS, *NEWER]


def small(body="m.content", prompt="", start=""):
    """`body` is the expression that writes a message's text, and `prompt` what follows the answer's header."""
    calls = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
    return (
        "{{ tools | tojson if tools }}" + start + "{% for m in messages %}<|{{ m.role }}|>{{ " + body + " }}"
        f"{calls}<|end|>{{% endfor %}}{{% if add_generation_prompt %}}<|assistant|>{prompt}{{% endif %}}"
    )


WITHOUT_REASONING = "m.content.split('</think>')[-1].lstrip()"
SMALL = {
    "plain": small(),
    # As R1's: it deletes reasoning, and prompts for some.
    "opens": small(WITHOUT_REASONING, "<think>\n"),
    # As Qwen3-Thinking's: it writes the last answer's reasoning, and prompts for some.
    "keeps": small(f"m.content if loop.last else {WITHOUT_REASONING}", "<think>\n"),
    # As DeepSeek-V3.1's: each answer follows </think>, unless `thinking` asks for <think>.
    "closes": small(
        f"('</think>' if m.role == 'assistant' else '') + (m.content if m.tool_calls else {WITHOUT_REASONING})",
        "{{ '<think>' if thinking else '</think>' }}",
    ),
    # As Qwen3's: reasoning stays after the last question, and a tool's reply in a user's turn is no question.
    "replies": small(
        f"m.content if loop.index > ns.question else {WITHOUT_REASONING}",
        start="{% set ns = namespace(question=0) %}{% for m in messages %}"
        "{% if m.role == 'user' and not m.content.endswith('</tool_response>') %}"
        "{% set ns.question = loop.index %}{% endif %}{% endfor %}",
    ),
    # As Mistral's: the system turn and the tools move to the last question, and calls need ids of nine characters.
    "moves": "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "{{ tools | tojson if tools and m == asked[-1] }}<|user|>"
    "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}<|assistant|>"
    "{% elif m.role == 'tool' %}{{ raise_exception('bad id') if m.tool_call_id | length != 9 }}"
    "<|tool|>{{ m.content }}#{{ m.tool_call_id }}<|assistant|>"
    "{% else %}{{ m.content }}{% for c in m.tool_calls %}{{ raise_exception('bad id') if c.id | length != 9 }}"
    "{{ c.function.name }}#{{ c.id }};{% endfor %}<|end|>{% endif %}{% endfor %}",
    # As Llama 3.1's: a tool's reply is written as JSON.
    "quotes": small("m.content | tojson if m.role == 'tool' else m.content"),
    # As gpt-oss's: calls end in a token of their own.
    "calls": small().replace("<|end|>", "{{ '<|call|>' if m.tool_calls else '<|end|>' }}"),
}
PARAMETERS = {"type": "object", "properties": {"part": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts.", "parameters": PARAMETERS}}]
SYSTEM = {"role": "system", "content": "Be brief."}
MARKER = r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|</assistant>|\[/?[A-Z_]{4,}\]"


def source_of(name):
    if name in SMALL:
        return SMALL[name]
    return real(f"{'newer/' if name in NEWER else ''}templates/{name}.jinja").read_text(encoding="utf-8")


def user(text):
    return {"role": "user", "content": text}


def answer(text, reasoning=None):
    return {"role": "assistant", "content": f"<think>\n{reasoning}\n</think>\n\n{text}" if reasoning else text}


def call(number, reasoning=None):
    function = {"name": "stock", "arguments": {"part": f"bolt {number}"}}
    return answer("", reasoning) | {"tool_calls": [{"id": f"id{number:07}", "type": "function", "function": function}]}


def reply(number, content="3"):
    return {"role": "tool", "content": content, "tool_call_id": f"id{number:07}"}


class Writer:
    """Renders chats under a template, or several named ones, and keeps the notes."""

    def __init__(self, folder, template, **settings):
        markers = {"<|user|>", "<|assistant|>", "<|tool|>", "<|end|>", *re.findall(MARKER, str(template))}
        self.tokenizer = reader_for(folder, special=sorted(markers), chat_template=template).tokenizer
        self.encoder = Encoder(DataConfig("", **settings), self.tokenizer)

    def render(self, *messages, tools=None, **variables):
        """As one sequence."""
        return self._noting(lambda writer: writer.sequence(), messages, tools, variables)

    def branches(self, *messages, tools=None, **variables):
        return self._noting(lambda writer: writer.branches(lambda prompt: False), messages, tools, variables)

    def _noting(self, write, messages, tools, variables):
        notes = Notes()
        written = write(self.encoder.writer(Chat(list(messages), tools, variables), "rows.jsonl:1", notes))
        self.said = " ".join(notes.lines())
        return written

    def encode(self, branch):
        (example,) = self.encoder.encode(Rendered([branch], "rows.jsonl:1"))
        return example

    def shown(self, *messages, **options):
        """The text, with each answer in «»."""
        rendered = self.render(*messages, **options)
        text = rendered.text
        for start, end in reversed(rendered.answers):
            text = f"{text[:start]}«{text[start:end]}»{text[end:]}"
        return text

    def prompt(self, *messages, tools=None, **variables):
        return self.tokenizer.decode(self.encoder.prompt(Chat(list(messages), tools, variables), "the prompt"))
