"""Random chats under each family's template, against what `families.py` spells out and transformers renders."""

import random
import re
from pathlib import Path

import pytest

from minitune.config import DataConfig
from minitune.data.encoder import Encoder
from minitune.data.files.record import Record
from minitune.data.notes import Notes
from minitune.data.rows.cells import Cells
from minitune.data.rows.reader import RowReader
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.io.hub import ModelFiles
from tests.data.families import FAMILIES, OWN, random_turns, spelled, template_of
from tests.data.templates import Writer, small

SPELLINGS = [None, "reasoning_content", "reasoning", "thinking", "parts"]
QUICK = [(name, 25) for name in OWN]
SLOW = [pytest.param(name, 400, marks=pytest.mark.slow) for name in FAMILIES]


def with_text_as_reasoning(turn):
    if "tool_calls" not in turn or not turn["content"]:
        return turn
    return turn | {"content": "", "reasoning": "\n\n".join(filter(None, [turn.get("reasoning"), turn["content"]]))}


class Expected:
    """The prompt for a chat's last answer, and what the model must write in each turn."""

    def __init__(self, family, theirs, turns, tools, variables):
        self.family, self.theirs, self.tools, self.variables = family, theirs, tools, variables
        self.turns = list(map(with_text_as_reasoning, turns)) if family.beside_calls == "reasoning" else list(turns)
        self.answers = [i for i, turn in enumerate(turns) if turn["role"] == "assistant"]
        self.last = self.answers[-1]
        self.opening, self.closing = family.thought
        reasoned = {i for i in self.answers if "reasoning" in self.turns[i]}
        self.kept = {i for i in reasoned if i == self.last or family.keeps(self.turns[: self.last], i)}

        # Reasoning follows the prompt for thinking. Under <think> tags, the last answer alone decides that.
        closes = self.render(self.answers[0], prompt=True).rstrip().endswith(self.closing.strip())
        self.is_switched = closes and bool((family.key and self.kept) or self.last in self.kept)
        self.is_switched &= family.variables[-1] == {"enable_thinking": False}
        if self.is_switched:
            self.variables = {"enable_thinking": True}
        elif closes and family.key is None and family.most_calls == 0:  # SmolLM3's closes it in earlier turns too
            self.turns = [{"role": turn["role"], "content": turn["content"]} for turn in turns]
            self.kept = set()
        self.is_dropped = self.kept != reasoned

    def render(self, count, prompt=False, **variables):
        messages = [spelled(turn, self.family.key) for turn in self.turns[:count]]
        options = {"add_generation_prompt": prompt, "tokenize": False}
        return self.theirs.apply_chat_template(messages, self.tools, **options, **self.variables | variables)

    def written(self, i):
        """Each text that is right. A turn with no reasoning may have an empty one, where the template writes that."""
        turn = self.turns[i]
        text = self.family.writes(turn, i == self.last)
        prompt = self.render(i, prompt=True)
        if i in self.kept and prompt.endswith("<think>\n\n</think>\n\n"):  # it follows the prompt for thinking
            prompt = self.render(i, prompt=True, enable_thinking=True)
        is_open = prompt.endswith(self.opening)
        if i in self.kept:
            if is_open:
                return [turn["reasoning"] + self.closing + text]
            return [self.opening + turn["reasoning"] + self.closing + text]
        if is_open:
            closed = [self.closing + text, self.closing.lstrip() + text]
            return closed if i == self.last else [*closed, text]
        if self.family.key or prompt.rstrip().endswith("</think>"):
            return [text]
        return [text, self.opening + self.closing + text]


def check(writer, theirs, family, generator):
    turns, tools = random_turns(generator, family)
    variables = generator.choice(family.variables)
    row = {"messages": [spelled(turn, generator.choice(SPELLINGS)) for turn in turns], "tools": tools}
    reader = RowReader(DataConfig(""), writer.encoder.template, "answers")
    (chat,) = reader.read(Cells(Record(1, row), "rows.jsonl:1", Notes())).conversations
    found = writer.render(*chat.messages, tools=chat.tools, **variables)
    expected = Expected(family, theirs, turns, tools, variables)

    prompt = expected.render(expected.last, prompt=True)
    assert found.text[: found.answers[-1][0]] == prompt
    spans = [found.text[start:end] for start, end in found.answers]
    for i, span in zip(expected.answers, spans, strict=True):
        assert span in expected.written(i)

    # The whole text is transformers', if that has the prompt and the answer. Nothing else is ever lost.
    whole = expected.render(len(turns))
    if whole.startswith(prompt + spans[-1]):
        assert found.text == whole
    assert set(re.findall(r"[QT]\d+\.", str(turns))) == set(re.findall(r"[QT]\d+\.", found.text))
    assert ("drops the reasoning" in writer.said) == expected.is_dropped
    assert ("prompts for no reasoning" in writer.said) >= expected.is_switched

    example = writer.encode(found)
    assert example.tokens.tolist() == theirs.encode(found.text, add_special_tokens=False)
    assert writer.tokenizer.decode(example.tokens[example.supervised].tolist()).strip() == "".join(spans).strip()
    assert writer.tokenizer.decode([example.tokens[example.supervised][-1]]) in family.stops


@pytest.mark.slow
def test_smollm3_with_its_own_tokenizer(tmp_path):
    folder = pytest.importorskip("huggingface_hub").try_to_load_from_cache("HuggingFaceTB/SmolLM3-3B", "tokenizer.json")
    if not isinstance(folder, str):
        pytest.skip("SmolLM3's tokenizer is not in the hub's cache")
    folder = Path(folder).parent
    writer = Writer(tmp_path, small())
    writer.tokenizer = Tokenizer(ModelFiles(str(folder)))
    writer.encoder = Encoder(DataConfig(""), writer.tokenizer)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    for seed in range(200):
        check(writer, theirs, FAMILIES["smollm3"], random.Random(seed))


@pytest.mark.parametrize(("name", "count"), QUICK + SLOW)
def test_what_is_supervised_is_what_the_model_must_write(name, count, tmp_path):
    writer = Writer(tmp_path, template_of(name))
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert writer.encoder.template.stop_tokens == list(FAMILIES[name].stops)
    for seed in range(count):
        check(writer, theirs, FAMILIES[name], random.Random(seed))
