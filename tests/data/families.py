"""What a model of each family must write for a turn, spelled out here without any template, and random chats.

A turn is {role, content}, and an assistant's may have `reasoning` and `tool_calls`.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tests.data.templates import PARAMETERS, source_of

TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": PARAMETERS}}
    for name in ("stock", "price")
]

# Small templates with the traits of gpt-oss's, Gemma 4's, Ministral's and Phi-3's, and their markers.
CHANNELS = (
    "<|start|>system<|message|>{{ reasoning_effort or 'medium' }}{{ tools | tojson if tools }}<|end|>"
    "{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | list %}"
    "{% set is_settled = later | rejectattr('tool_calls') | list %}"
    "{% set is_last = loop.last and not add_generation_prompt %}"
    "{{ raise_exception('one or the other') if m.tool_calls and m.thinking and m.content }}"
    "{% set thought = ((m.thinking or m.content) if not is_settled) if m.tool_calls else (m.thinking if is_last) %}"
    "{% if thought %}<|start|>assistant<|channel|>analysis<|message|>{{ thought }}<|end|>{% endif %}<|start|>assistant"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if is_last else '<|end|>' }}"
    "{% endif %}{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
THOUGHTS = (
    "{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}{% set ns = namespace(calls=[]) %}"
    "{% for m in messages %}{% set before = loop.previtem.role if loop.previtem %}"
    "{% if m.role == 'tool' %}{{ '<|tool_response>' if before == 'tool' }}"
    "{% for c in ns.calls if c.id == m.tool_call_id %}{{ c.function.name }}{% endfor %}:{{ m.content }}<tool_response|>"
    "{% elif m.role != 'assistant' %}{{ '<turn|>' if before == 'tool' }}<|turn>{{ m.role }}\n{{ m.content }}<turn|>"
    "{% else %}{{ '<|turn>model\n' if before != 'tool' }}{% set ns.calls = m.tool_calls %}"
    "{% if m.reasoning and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}{% for c in m.tool_calls %}"
    '<|tool_call>call:{{ c.function.name }}{part:<|"|>{{ c.function.arguments.part }}<|"|>}<tool_call|>{% endfor %}'
    "{{ '<|tool_response>' if m.tool_calls else (m.content | trim) + '<turn|>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{% if messages[-1].role != 'tool' %}"
    "<|turn>model\n{{ '<|channel>thought\n<channel|>' if not enable_thinking }}"
    "{% else %}{{ '<|channel>thought\n' if enable_thinking }}{% endif %}{% endif %}"
)
PARTS = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{% if m.role != 'assistant' %}[INST]{{ m.content }}[/INST]{% else %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endif %}{% endfor %}"
)
LAST_EOS = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}"
)
OWN = {"channels": CHANNELS, "thoughts": THOUGHTS, "parts": PARTS, "last-eos": LAST_EOS}


def functions(turn):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in turn.get("tool_calls", [])]


def plain(end):
    return lambda turn, is_last: turn["content"] + end


def as_json(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def qwen3(turn, is_last):
    pieces = [turn["content"], *(as_json(*function) for function in functions(turn))]
    return "\n".join(filter(None, pieces)) + "<|im_end|>"


def qwen3_5(turn, is_last):
    form = "<tool_call>\n<function={}>\n<parameter=part>\n{}\n</parameter>\n</function>\n</tool_call>"
    calls = "\n".join(form.format(name, arguments["part"]) for name, arguments in functions(turn))
    return "\n\n".join(filter(None, [turn["content"], calls])) + "<|im_end|>"


def gemma4(turn, is_last):
    form = '<|tool_call>call:{}{{part:<|"|>{}<|"|>}}<tool_call|>'
    calls = "".join(form.format(name, arguments["part"]) for name, arguments in functions(turn))
    return calls + "<|tool_response>" if calls else turn["content"] + "<turn|>"


def harmony(turn, is_last):
    """An earlier answer is followed by <|end|>, which a model must never write there."""
    for name, arguments in functions(turn):
        return f" to=functions.{name}<|channel|>commentary json<|message|>{json.dumps(arguments)}<|call|>"
    return f"<|channel|>final<|message|>{turn['content']}{'<|return|>' * is_last}"


def ministral(turn, is_last):
    calls = "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}" for name, arguments in functions(turn))
    return f"{turn['content']}{calls}</s>"


def nemo(turn, is_last):
    calls = [call["function"] | {"id": call["id"]} for call in turn.get("tool_calls", [])]
    return (f"[TOOL_CALLS]{json.dumps(calls)}" if calls else turn["content"]) + "</s>"


def always(turns, i):
    return True


def since_the_question(turns, i):
    return all(turn["role"] != "user" for turn in turns[i:])


def until_an_answer(turns, i):
    return all(turn["role"] != "assistant" or "tool_calls" in turn for turn in turns[i:])


@dataclass(frozen=True)
class Family:
    """How one family's models write."""

    writes: Callable  # a turn, but for its reasoning
    stops: tuple[str, ...]
    keeps: Callable = always  # whether a prompt has the reasoning of turn i
    thought: tuple[str, str] = ("<think>\n", "\n</think>\n\n")  # what is around reasoning
    key: str | None = None  # where transformers takes reasoning, if not in the content
    most_calls: int = 3  # in one turn
    beside_calls: str = "kept"  # what becomes of a text beside calls: kept, refused or reasoning
    reasons_for_calls: bool = True
    variables: list[dict] = field(default_factory=lambda: [{}])


SWITCHED = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
QWEN3 = Family(qwen3, ("<|im_end|>",), since_the_question)
QWEN3_5 = replace(QWEN3, writes=qwen3_5, variables=SWITCHED)
GEMMA4 = Family(
    gemma4,
    ("<turn|>", "<|tool_response>"),
    since_the_question,
    ("<|channel>thought\n", "\n<channel|>"),
    "reasoning",
    beside_calls="refused",
    variables=SWITCHED,
)
HARMONY = Family(
    harmony,
    ("<|return|>", "<|call|>"),
    until_an_answer,
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    "thinking",
    most_calls=1,
    beside_calls="reasoning",
    variables=[{}, {"reasoning_effort": "high"}],
)
MINISTRAL = Family(ministral, ("</s>",), thought=("[THINK]", "[/THINK]"), key="parts")
FAMILIES = {
    "channels": HARMONY,
    "thoughts": GEMMA4,
    "parts": MINISTRAL,
    "last-eos": Family(plain("<|end|>"), ("<|end|>",), most_calls=0),
    "smollm3": Family(plain("<|im_end|>"), ("<|im_end|>",), most_calls=0, variables=SWITCHED),
    "qwen3": replace(QWEN3, variables=SWITCHED),
    "qwen3-thinking-2507": QWEN3,
    "qwen3-instruct-2507": replace(QWEN3, keeps=always, reasons_for_calls=False),
    "qwen3.5-think": QWEN3_5,
    "qwen3.5-nothink": QWEN3_5,
    "gemma-3": Family(plain("<end_of_turn>"), ("<end_of_turn>",), most_calls=0),
    "gemma-4-31b": GEMMA4,
    "gemma-4-e": GEMMA4,
    "gpt-oss": HARMONY,
    "ministral-3-reasoning": MINISTRAL,
    "mistral-nemo": Family(nemo, ("</s>",), beside_calls="refused", reasons_for_calls=False),
    "phi-4": Family(plain("<|im_end|>"), ("<|im_end|>",), most_calls=0),
}


def template_of(name):
    return OWN.get(name) or source_of(name)


def random_turns(generator, family):
    """One to five questions, each with up to three rounds of calls. It may end anywhere after its first answer."""
    turns = []

    def text(letter):
        form = generator.choice(["{}", "{}", "<b>{}</b> é", "{}\nstock, price\n\nassistant", '"{}" {{x}}'])
        return form.format(f"{letter}{len(turns)}.")

    def assistant(content, may_reason=True):
        reasoning = {"reasoning": text("R")} if generator.random() < 0.5 and may_reason else {}
        return {"role": "assistant", "content": content} | reasoning

    if generator.random() < 0.4:
        turns.append({"role": "system", "content": text("S")})
    has_tools = family.most_calls > 0 and generator.random() < 0.7
    for _ in range(generator.choice([1, 1, 2, 2, 3, 5])):
        turns.append({"role": "user", "content": text("Q")})
        for _ in range(generator.choice([0, 1, 1, 2, 3]) if has_tools else 0):
            has_text = family.beside_calls != "refused" and generator.random() < 0.3
            calls = []
            for n in range(generator.randint(1, family.most_calls)):
                function = {"name": generator.choice(["stock", "price"]), "arguments": {"part": f"P{len(turns)}-{n}"}}
                calls.append({"id": f"id{len(turns):06}{n}", "type": "function", "function": function})
            turns.append(assistant(text("A") if has_text else "", family.reasons_for_calls) | {"tool_calls": calls})
            for call in calls:
                content = generator.choice([text("T"), text("T"), ""])
                turns.append({"role": "tool", "content": content, "tool_call_id": call["id"]})
        turns.append(assistant(text("A")))

    first_answer = [turn["role"] for turn in turns].index("assistant")
    if generator.random() < 0.4:
        del turns[generator.randint(first_answer + 1, len(turns)) :]
    return turns, TOOLS if has_tools else None


def spelled(turn, key):
    """With its reasoning under this key, in a part of the content, or else in <think> tags."""
    if "reasoning" not in turn:
        return turn
    turn = dict(turn)
    reasoning = turn.pop("reasoning")
    if key is None:
        return turn | {"content": f"<think>\n{reasoning}\n</think>\n\n{turn['content']}"}
    if key == "parts":
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": turn["content"]}]
        return turn | {"content": parts}
    return turn | {key: reasoning}
