"""One chat, written as each provider and trainer writes it, and stored in each file format.

A `Talk` is the chat in no format at all. Each writer follows its format's own documentation, and SPELLINGS says
which chats that format has words for.
"""

import csv
import gzip
import io
import json
from dataclasses import dataclass, field
from types import SimpleNamespace

import pyarrow.parquet

from minitune.data.files.in_memory import write_rows

SCHEMA = {"type": "object", "properties": {"part": {"type": "string"}}}
TOOL = {"name": "stock", "description": "Counts a part.", "parameters": SCHEMA}


@dataclass(frozen=True)
class Call:
    id: str
    arguments: dict
    result: str | dict


@dataclass(frozen=True)
class Answer:
    text: str
    reasoning: str = ""
    calls: tuple = ()
    learned: bool = True


@dataclass(frozen=True)
class Talk:
    """Each round is a question and its answers. All of those but the last have calls."""

    system: str
    rounds: list = field(default_factory=list)

    @property
    def answers(self):
        return [answer for _, answers in self.rounds for answer in answers]

    @property
    def calls(self):
        return [call for answer in self.answers for call in answer.calls]

    def turns(self, user, assistant, replies, system=None):
        """Each argument writes one kind of turn, and returns a list."""
        turns = system(self.system) if system and self.system else []
        for question, answers in self.rounds:
            turns += user(question)
            for answer in answers:
                turns += assistant(answer)
                turns += replies(answer.calls) if answer.calls else []
        return turns


def given(**keys):
    """The keys that hold something."""
    return {key: value for key, value in keys.items() if value not in (None, "", [], ())}


def unless_learned(answer, **switch):
    return {} if answer.learned else switch


def dumped(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def thought(answer):
    return f"<think>\n{answer.reasoning}\n</think>\n\n" if answer.reasoning else ""


def plain(role):
    return lambda text: [{"role": role, "content": text}]


def openai_calls(answer):
    functions = [(call.id, {"name": "stock", "arguments": dumped(call.arguments)}) for call in answer.calls]
    return [{"id": id, "type": "function", "function": function} for id, function in functions]


def openai_replies(calls):
    return [{"role": "tool", "tool_call_id": call.id, "content": call.result} for call in calls]


def openai_tools(talk):
    return given(tools=[{"type": "function", "function": TOOL}] if talk.calls else None)


def openai_turns(talk):
    def assistant(answer):
        turn = given(content=answer.text, reasoning_content=answer.reasoning, tool_calls=openai_calls(answer))
        return [{"role": "assistant"} | turn | unless_learned(answer, weight=0)]

    return talk.turns(plain("user"), assistant, openai_replies, plain("system"))


def openai(talk):
    return {"messages": openai_turns(talk)} | openai_tools(talk)


def server_log(talk):
    """The reasoning three times over, among a log's own keys."""

    def assistant(answer):
        turn = {"role": "assistant", "content": thought(answer) + answer.text, "tool_calls": openai_calls(answer)}
        turn |= {"reasoning": answer.reasoning, "reasoning_content": answer.reasoning, "refusal": None}
        return [turn | {"annotations": [], "created_at": 1, "usage": {"total_tokens": 3}, "train": answer.learned}]

    return {"messages": talk.turns(plain("user"), assistant, openai_replies, plain("developer"))} | openai_tools(talk)


def responses(talk):
    def message(role, kind):
        return lambda text: [{"type": "message", "role": role, "content": [{"type": kind, "text": text}]}]

    def assistant(answer):
        summary = [{"type": "summary_text", "text": answer.reasoning}]
        items = [{"type": "reasoning", "id": "rs_1", "summary": summary}] if answer.reasoning else []
        items += message("assistant", "output_text")(answer.text) if answer.text else []
        for call in answer.calls:
            function = {"name": "stock", "arguments": dumped(call.arguments)}
            items.append({"type": "function_call", "id": "fc_1", "call_id": call.id} | function)
        return [item | unless_learned(answer, weight=0) for item in items]

    def replies(calls):
        return [{"type": "function_call_output", "call_id": c.id, "output": dumped(c.result)} for c in calls]

    turns = talk.turns(message("user", "input_text"), assistant, replies, message("developer", "input_text"))
    return {"messages": turns} | given(tools=[{"type": "function"} | TOOL] if talk.calls else None)


def anthropic(talk):
    def text(words):
        return [{"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}] if words else []

    def assistant(answer):
        parts = [{"type": "thinking", "thinking": answer.reasoning, "signature": "c2ln"}] if answer.reasoning else []
        parts += text(answer.text)
        parts += [{"type": "tool_use", "id": c.id, "name": "stock", "input": c.arguments} for c in answer.calls]
        return [{"role": "assistant", "content": parts} | unless_learned(answer, training=False)]

    def replies(calls):
        parts = [{"type": "tool_result", "tool_use_id": c.id, "content": text(dumped(c.result))} for c in calls]
        return [{"role": "user", "content": parts}]

    turns = talk.turns(lambda words: [{"role": "user", "content": text(words)}], assistant, replies)
    tool = {"name": "stock", "description": TOOL["description"], "input_schema": SCHEMA}
    return {"messages": turns} | given(system=text(talk.system), tools=[tool] if talk.calls else None)


def bedrock(talk):
    def text(words):
        return [{"text": words}] if words else []

    def assistant(answer):
        reasoning = {"reasoningText": {"text": answer.reasoning, "signature": "c2ln"}}
        parts = ([{"reasoningContent": reasoning}] if answer.reasoning else []) + text(answer.text)
        parts += [{"toolUse": {"toolUseId": c.id, "name": "stock", "input": c.arguments}} for c in answer.calls]
        return [{"role": "assistant", "content": parts} | unless_learned(answer, weight=0)]

    def replies(calls):
        results = [(c.id, {"text" if isinstance(c.result, str) else "json": c.result}) for c in calls]
        parts = [{"toolResult": {"toolUseId": id, "content": [part], "status": "success"}} for id, part in results]
        return [{"role": "user", "content": parts}]

    turns = talk.turns(lambda words: [{"role": "user", "content": text(words)}], assistant, replies)
    spec = {"name": "stock", "description": TOOL["description"], "inputSchema": {"json": SCHEMA}}
    tools = {"tools": [{"toolSpec": spec}]} if talk.calls else None
    return {"messages": turns} | given(system=text(talk.system), toolConfig=tools)


def gemini(talk):
    def assistant(answer):
        parts = [{"text": answer.reasoning, "thought": True}] if answer.reasoning else []
        parts += [{"text": answer.text, "thoughtSignature": "c2ln"}] if answer.text else []
        parts += [{"functionCall": {"name": "stock", "args": call.arguments}} for call in answer.calls]
        return [{"role": "model", "parts": parts} | unless_learned(answer, weight=0)]

    def replies(calls):
        parts = [{"functionResponse": {"name": "stock", "response": call.result}} for call in calls]
        return [{"role": "user", "parts": parts}]

    turns = talk.turns(lambda words: [{"role": "user", "parts": [{"text": words}]}], assistant, replies)
    system = {"role": "system", "parts": [{"text": talk.system}]} if talk.system else None
    tools = [{"functionDeclarations": [TOOL]}] if talk.calls else None
    return {"contents": turns} | given(systemInstruction=system, tools=tools)


def langchain(talk):
    def message(kind, content, **more):
        data = {"content": content, "additional_kwargs": {}, "response_metadata": {}, "type": kind, "name": None}
        return [{"type": kind, "data": data | more}]

    def assistant(answer):
        calls = [{"name": "stock", "args": c.arguments, "id": c.id, "type": "tool_call"} for c in answer.calls]
        raw = given(reasoning_content=answer.reasoning, tool_calls=openai_calls(answer))
        more = {"tool_calls": calls, "invalid_tool_calls": [], "additional_kwargs": raw, "example": False}
        return message("ai", answer.text, **more, **unless_learned(answer, weight=0))

    def replies(calls):
        return [message("tool", dumped(c.result), tool_call_id=c.id, status="success")[0] for c in calls]

    turns = talk.turns(lambda text: message("human", text), assistant, replies, lambda text: message("system", text))
    return {"messages": turns} | openai_tools(talk)


def swift(talk):
    def assistant(answer):
        said = thought(answer) + answer.text
        turns = plain("assistant")(said) if said else []
        turns += [plain("tool_call")(dumped({"name": "stock", "arguments": c.arguments}))[0] for c in answer.calls]
        return [turn | {"loss": answer.learned} for turn in turns]

    def replies(calls):
        return [plain("tool_response")(dumped(call.result))[0] for call in calls]

    turns = talk.turns(plain("user"), assistant, replies, plain("system"))
    return {"messages": turns} | given(tools=dumped([{"type": "function", "function": TOOL}]) if talk.calls else None)


def sharegpt(talk):
    def assistant(answer):
        calls = [{"name": "stock", "arguments": call.arguments} for call in answer.calls]
        value = thought(answer) + (dumped(calls if len(calls) > 1 else calls[0]) if calls else answer.text)
        return [{"from": "function_call" if calls else "gpt", "value": value} | unless_learned(answer, weight=0)]

    def replies(calls):
        return [{"from": "observation", "value": dumped(call.result)} for call in calls]

    turns = talk.turns(lambda text: [{"from": "human", "value": text}], assistant, replies)
    return {"conversations": turns} | given(system=talk.system, tools=dumped([TOOL]) if talk.calls else None)


def typed_values(talk):
    """LLaMA-Factory's."""

    def turn(role, parts, weight=0.0):
        content = [{"type": kind, "value": value} for kind, value in parts if value]
        return [{"role": role, "content": content, "loss_weight": weight}]

    def assistant(answer):
        calls = [("tool_call", dumped({"name": "stock", "arguments": call.arguments})) for call in answer.calls]
        parts = [("reasoning", answer.reasoning), ("text", answer.text), *calls]
        return turn("assistant", parts, float(answer.learned))

    def replies(calls):
        return [turn("tool", [("text", dumped(call.result))])[0] for call in calls]

    def text(role):
        return lambda words: turn(role, [("text", words)])

    return {"messages": talk.turns(text("user"), assistant, replies, text("system"))} | openai_tools(talk)


def exchanges(prompt_key, answer_key):
    def write(talk):
        turns = [
            {prompt_key: question, answer_key: thought(answer) + answer.text} | unless_learned(answer, loss=False)
            for question, (answer,) in talk.rounds
        ]
        return {"conversation": [given(system=talk.system) | turns[0], *turns[1:]]}

    return write


def alpaca(talk):
    *history, (question, answer) = [[question, thought(answer) + answer.text] for question, (answer,) in talk.rounds]
    return {"instruction": question, "input": "", "output": answer, "history": history} | given(system=talk.system)


def split_after_first_question(talk):
    turns = openai_turns(talk)
    length = 2 if talk.system else 1
    return turns[:length], turns[length:]


def prompt_and_completion(talk):
    prompt, completion = split_after_first_question(talk)
    return {"prompt": prompt, "completion": completion} | openai_tools(talk)


def has_no_calls(talk):
    return not talk.calls


# name: (the writer, whether it can write this chat, the settings that its rows need)
SPELLINGS = {
    "openai": (openai, None, {}),
    "a server's log": (server_log, None, {}),
    "openai's responses": (responses, None, {}),
    "anthropic": (anthropic, None, {}),
    "bedrock": (bedrock, None, {}),
    "gemini": (gemini, None, {}),
    "langchain": (langchain, None, {}),
    "ms-swift": (swift, None, {}),
    "llama-factory": (typed_values, None, {}),
    "sharegpt": (sharegpt, lambda talk: not any(answer.calls and answer.text for answer in talk.answers), {}),
    "human and assistant": (exchanges("human", "assistant"), has_no_calls, {}),
    "input and output": (exchanges("input", "output"), has_no_calls, {}),
    "query and response": (exchanges("query", "response"), has_no_calls, {}),
    "alpaca": (alpaca, lambda talk: not talk.calls and all(answer.learned for answer in talk.answers), {}),
    "prompt and completion": (prompt_and_completion, None, {}),
    "a named column": (lambda talk: {"chosen": openai_turns(talk)} | openai_tools(talk), None, {"messages": "chosen"}),
    "a mapped column that repeats the prompt": (
        lambda talk: {"question": talk.rounds[0][0], "chosen": openai_turns(talk)},
        has_no_calls,
        {"prompt": "{question}", "response": "{chosen}"},
    ),
}


def as_jsonl(row):
    return json.dumps(row).encode() + b"\n"


def as_table(row, delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([list(row), [dumped(cell) for cell in row.values()]])
    return out.getvalue().encode()


def arrow_table(row):
    """A column whose values have no one type holds JSON text, as it does on the hub."""
    columns = {}
    for name, cell in row.items():
        try:
            columns[name] = pyarrow.array([cell])
            assert "struct<>" not in str(columns[name].type)  # which Parquet cannot store
        except (pyarrow.ArrowException, AssertionError):
            columns[name] = pyarrow.array([dumped(cell)])
    return pyarrow.table(columns)


def as_parquet(row):
    out = io.BytesIO()
    pyarrow.parquet.write_table(arrow_table(row), out)
    return out.getvalue()


def as_arrow(row):
    out = io.BytesIO()
    table = arrow_table(row)
    with pyarrow.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table)
    return out.getvalue()


def by_columns(row):
    return json.dumps({name: {"0": cell} for name, cell in row.items()}).encode()


def in_file(ending, to_bytes):
    def store(row, folder):
        path = folder / f"rows{ending}"
        path.write_bytes(to_bytes(row))
        return path

    return store


UNMARKED = SimpleNamespace(has_written=lambda *_: False, images=None)  # all that a reader of rows asks of a template

# name: what stores a row in a folder, and returns the path
FORMATS = {
    "jsonl": in_file(".jsonl", as_jsonl),
    "json": in_file(".json", lambda row: json.dumps([row], indent=2, ensure_ascii=False).encode()),
    "csv": in_file(".csv", lambda row: as_table(row, ",")),
    "tsv": in_file(".tsv", lambda row: as_table(row, "\t")),
    "parquet": in_file(".parquet", as_parquet),
    "gzip": in_file(".jsonl.gz", lambda row: gzip.compress(as_jsonl(row))),
    "arrow": in_file(".arrow", as_arrow),
    "zstd": in_file(".jsonl.zst", lambda row: pyarrow.compress(as_jsonl(row), "zstd", asbytes=True)),
    "pandas": in_file(".json", by_columns),
    "in memory": lambda row, folder: write_rows([row], "data", folder),
}
