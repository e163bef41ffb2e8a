"""What looks like a placeholder is filled or refused, and JSON stays JSON."""

import json
import random
import re

import pytest

from minitune import UserError
from minitune.config import DataConfig
from minitune.data.files.record import Record
from minitune.data.notes import Notes
from minitune.data.rows.cells import Cells
from minitune.data.rows.mapping import ColumnMapping

ROW = {"q": "Why?", "answer": 42}
NAMES = ["Ticket Text", "user-query", "question.text", "0", "问题", "Price ($)", "Customer's name", "a[0]", " hint "]


def fill(setting, *files, key="system", notes=None):
    """The setting, filled from the last row of the last file. A file is a row, or a list of them."""
    config = DataConfig("")
    object.__setattr__(config, key, setting)  # one key alone, which a config would refuse
    mapping = ColumnMapping(config)
    for number, rows in enumerate(files or [ROW]):
        records = [Record(1, row) for row in (rows if isinstance(rows, list) else [rows])]
        mapping.begin_file(f"file{number}:1", records[:1], [key])
        filled = mapping.fill(key, Cells(records[-1], f"file{number}:{len(records)}", notes or Notes()))
    return filled


@pytest.mark.parametrize("key", ["prompt", "response", "reasoning", "text", "system"])
@pytest.mark.parametrize("before", ["", "{q} "])
def test_a_placeholder_is_filled_or_refused_and_the_error_shows_how_to_keep_it(key, before):
    for name in NAMES:
        placeholder = "{" + name + "}"
        assert fill(before + placeholder, ROW | {name: "cell"}, key=key).endswith("cell")
        with pytest.raises(UserError, match=f"file0:1: data.{key} .*{re.escape(placeholder)}") as error:
            fill(before + placeholder, key=key)
        escaped = re.search(r"To keep it as text, write (.*)\.$", str(error.value))[1]
        if before or key in ("prompt", "system"):
            assert fill(before + escaped, key=key) == before.replace("{q}", "Why?") + placeholder


@pytest.mark.parametrize(
    "setting",
    [
        r"\boxed{{result}}",
        r"\text{in {unit} here}",
        r"\text{Q}{context}",
        r"{q}\n{context}",
        "{q}{context}",
        "{q}_{context}",
        "ticket_{id}",
        "_{title}_",
        "${price}",
        '{"a": "{name}"}',
        '{"a": {n}}',
    ],
)
def test_a_placeholder_beside_latex_or_json_is_still_one(setting):
    with pytest.raises(UserError, match="which is no column"):
        fill(setting)


@pytest.mark.parametrize(
    "text",
    [
        r"\text{cm} \boxed{} x^{2} a_{ij} log_{2} \sum_{ij}^{n} \hat{x}_{ij} \sqrt[3]{x} \operatorname*{argmax}",
        r"\frac{a}{b} \frac{\sqrt{a}}{b} \begin{array}{cc} {\bf a} \{a\} 1{,}000 \text{answers}",
        """{"a": {"b": [1, {}]}} { "answer": 1 } {'a': 1} { } {...}""",
    ],
)
@pytest.mark.parametrize("key", ["prompt", "system"])
def test_latex_and_json_are_no_placeholders(text, key):
    notes = Notes()
    assert fill(text, key=key, notes=notes) == text and not notes.lines()


@pytest.mark.parametrize(
    ("setting", "expected", "note"),
    [
        (r"\boxed{{answer}}", r"\boxed{42}", None),
        (r"\boxed{answer}", r"\boxed42", "Write {{answer}} for the cell in braces"),
        (r"\boxed{{=answer}} \frac{{=q}}{b}", r"\boxed{answer} \frac{q}{b}", None),
        ("{{answer}}", "{42}", "gives the cell in braces"),
        ("{{answers}}", "{answers}", "gives the text {answers}"),
        ("{{=answer}} {{{=name}}}", "{answer} {{name}}", None),
        ('{{"a": {answer}}}', '{{"a": 42}}', "which stay double"),
        ("{yes, no}", "{yes, no}", "stays as text"),
    ],
)
def test_double_braces_and_literals(setting, expected, note):
    notes = Notes()
    assert fill(setting, notes=notes) == expected
    assert note in notes.lines()[0] if note else not notes.lines()


@pytest.mark.parametrize("setting", ["Q: {Last, First}", "{{question}}"])
def test_a_prompt_with_no_column_gets_no_benefit_of_the_doubt(setting):
    with pytest.raises(UserError, match=r"data\.prompt names no column.* write \{\{="):
        fill(setting, key="prompt")


@pytest.mark.parametrize("setting", ["{q} {context}", "{q} {{context}}", r"{q} \text{context}"])
def test_a_column_of_one_file_or_of_late_rows_is_never_text_elsewhere(setting):
    wider = ROW | {"context": "c"}
    for files, lacking in (((wider, ROW), "file1:1"), ((ROW, wider), "file0:1")):
        with pytest.raises(UserError, match=lacking + r": data\.prompt has \{context\}"):
            fill(setting, *files, key="prompt")
    with pytest.raises(UserError, match="the first row"):
        fill(setting, [ROW, wider], key="prompt")


def test_skipping_bad_rows_does_not_let_a_placeholder_through(reader):
    settings = {"prompt": "{q} {hint}", "response": "{answer}", "bad_rows": "skip"}
    with pytest.raises(UserError, match=r"has \{hint\}, which is no column"):
        reader.read([ROW] * 1000 + [ROW | {"hint": "h"}], **settings)
    reader.path.write_text("{\n" * 1000 + json.dumps(ROW))
    with pytest.raises(UserError, match="No example"):
        reader.read(**settings)


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.mark.parametrize(("before", "after"), [("", ""), ("```json\n", "\n```"), ('The 27" one [sic]: ', " Done.")])
def test_any_text_comes_back_out_of_json(before, after):
    generator = random.Random(0)
    setting = before + r'{"a\"": "{x}", "b": ["\\{x} and {x}", {x}], "{x}!": {"c": {x}}}' + after
    pieces = ['"', "\\", "\n", "\t", "\x00", "n", "u", "é", "{x}", "}", "]", ", ", ": ", "1"]
    for _ in range(200):
        cell = "x" + "".join(generator.choices(pieces, k=generator.randrange(8)))
        found = strict(fill(setting, {"x": cell}).removeprefix(before).removesuffix(after))
        assert found == {'a"': cell, "b": [f"\\{cell} and {cell}", cell], f"{cell}!": {"c": cell}}


@pytest.mark.parametrize(
    ("setting", "cell", "value", "is_rewritten"),
    [
        ('"{x}"', '27" monitor, C:\\new', '27" monitor, C:\\new', True),
        ('"{x}"', "plain é", "plain é", False),
        ('"{x}"', None, "", False),
        ('"{x}"', ["a"], '["a"]', True),
        ("{x}", 1.5, 1.5, False),
        ("{x}", {"a": [True]}, {"a": [True]}, False),
        ("{x}", {"a": float("inf")}, {"a": None}, True),
        ("{x}", None, None, True),
        ("{x}", "", None, True),
        ("{x}", "42", 42, False),
        ("{x}", '{"a": 1}', {"a": 1}, False),
        ("{x}", "007", "007", True),
        ("{x}", "NaN", "NaN", True),
        ("{x}", '1, "b": 2', '1, "b": 2', True),
        ("{x}.5", 2, 2.5, False),
        ("[{x}]", '"a", "b"', ["a", "b"], False),
        ("[{x}]", None, [], False),
        ("[0, {x}]", None, [0, None], True),
    ],
)
def test_a_cell_as_a_json_value(setting, cell, value, is_rewritten):
    notes = Notes()
    assert strict(fill('{"n": ' + setting + "}", {"x": cell}, notes=notes)) == {"n": value}
    assert ("is inside JSON" in str(notes.lines()) or "read as null" in str(notes.lines())) == is_rewritten


def test_brackets_and_quotes_alone_are_not_json():
    assert fill('[{x}] "{x}" {x}', {"x": 'a"b'}) == '[a"b] "a"b" a"b'


def test_a_csv_teaches_valid_json(reader, capsys):
    reader.path = reader.path.with_suffix(".csv")
    reader.path.write_text('q,summary,n\nWhy?,"27"" monitor, C:\\new\nline",3\n')
    (example,) = reader.read(prompt="{q}", response='{"summary": "{summary}", "n": {n}}')
    assert strict(reader.spans(example)[0].removesuffix("<|end|>")) == {"summary": '27" monitor, C:\\new\nline', "n": 3}
    assert "{summary} in data.response is inside JSON" in capsys.readouterr().err
