"""A template comes with a downloaded model, and may be made to run for ever or to fill the memory."""

import importlib.util
import json
import random
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import jinja2
import pytest

from minitune import UserError
from minitune.data.templates.jinja import Program
from tests.data.families import FAMILIES, random_turns, spelled
from tests.data.helpers import chat, reader_for
from tests.data.templates import STOCK, small, source_of
from tests.support import ROOT

BIG = "{% set big = 'x' * 1000000 %}"
HUGE = 5_000_000_000


def nested(body, over="range(99999)", depth=2):
    return f"{{% for _ in {over} %}}" * depth + body + "{% endfor %}" * depth


def doubling(expression, start="'xx'"):
    return f"{{% set ns = namespace(a={start}) %}}" + nested(f"{{% set a = ns.a %}}{{% set ns.a = {expression} %}}")


EXPRESSIONS = [
    *(f"'x' * {HUGE}", f"{HUGE} * [0]", f"'x' | indent({HUGE}, true)", f"[[1]] | tojson(indent={HUGE})"),
    *(f"[1] | batch({HUGE}, 0) | list", "big.replace('x', big)", "big | replace('x', big)", "range(99999) | join(big)"),
    *("range(99999) | list | tojson(separators=(big, big))", "9 ** (9 ** (9 ** 9))", f"range({HUGE}) | list"),
]
COSTLY = [
    nested(""),
    nested("x"),
    nested("", "messages", depth=40),
    nested("{% for _ in range(99999) if false %}{% endfor %}", depth=1),
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f(a) %}{{ f(a ~ a) }}{% endmacro %}{{ f('x') }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    BIG + "{% set text %}" + nested("{{ big }}") + "{% endset %}",
    BIG + "".join(f"{{% set v{n} = big[{n}:] %}}" for n in range(2000)),
    *(doubling(e) for e in ("a ~ a", "a + a", "[a, a] | join", "a | replace('x', 'xx')", "a | tojson")),
    doubling("a * a", "3"),
    *(f"{BIG}{{{{ {expression} }}}}" for expression in EXPRESSIONS),
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
    "{{ 1 }}" * 100_000,
]
UNDER_A_CAP = """
import json, resource, sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from minitune.data.templates.template import ChatTemplate
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.errors import UserError
from minitune.io.hub import ModelFiles

def load(source):
    try:
        ChatTemplate(source, "bad.jinja", tokenizer, datetime.now())
    except UserError as error:
        return str(error)
    return "accepted"

tokenizer = Tokenizer(ModelFiles(sys.argv[1]))
with ThreadPoolExecutor(1) as worker:
    worker.submit(load, "").result()
    in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    print(json.dumps(list(worker.map(load, json.load(sys.stdin)))))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the memory as Linux does")
def test_costly_templates_are_refused_by_name_under_a_cap_and_off_the_main_thread(tiny):
    command = [sys.executable, "-c", UNDER_A_CAP, str(tiny)]
    done = subprocess.run(command, input=json.dumps(COSTLY), capture_output=True, text=True, cwd=ROOT, check=True)
    said = dict(zip(COSTLY, json.loads(done.stdout), strict=True))
    assert not {source[:200]: message for source, message in said.items() if "bad.jinja" not in message}


def test_a_limit_stops_the_run_though_bad_rows_are_skipped(tmp_path):
    trap = "{% if messages[0].content == 'Go' %}{{ 'x' * 5000000000 }}{% endif %}"
    reader = reader_for(tmp_path, chat_template=small(start=trap))
    with pytest.raises(UserError, match=r"rows.jsonl:2: the chat template in .* past the limit") as error:
        reader.read([chat("Hi", "Yes"), chat("Go", "Yes"), chat("Hi", "Yes")], bad_rows="skip")
    assert "bad_rows" not in str(error.value)


ARGUMENTS = {"part": "é\"x'<b>", "n": 1, "f": 1.5, "e": 1e-7, "t": True, "z": None, "l": ["a", 1, False, {"k": 1e20}]}


def templates_at_hand():
    trl = importlib.util.find_spec("trl")
    paths = [*Path(trl.origin).parent.glob("chat_templates/*.jinja")] if trl else []
    return [*STOCK, *(pytest.param(path, id=f"trl {path.stem}", marks=pytest.mark.slow) for path in sorted(paths))]


@pytest.mark.parametrize("name", templates_at_hand())
def test_a_template_writes_what_it_does_in_transformers(name):
    theirs = pytest.importorskip("transformers.utils.chat_template_utils")._compile_jinja_template
    source = name.read_text(encoding="utf-8") if isinstance(name, Path) else source_of(name)
    ours = Program(source, "x", datetime.now())
    for seed in range(10):
        turns, tools = random_turns(random.Random(seed), FAMILIES["qwen3"])
        for call in (call for turn in turns for call in turn.get("tool_calls", [])):
            call["function"]["arguments"] = ARGUMENTS
        messages = [spelled(turn, [None, "reasoning_content", "thinking"][seed % 3]) for turn in turns]
        variables = {"tools": tools, "add_generation_prompt": seed % 2 == 0, "bos_token": "<s>", "eos_token": "</s>"}
        try:
            expected = theirs(source).render(messages=messages, documents=None, **variables)
        except (jinja2.TemplateError, TypeError):  # it takes no such chat
            continue
        assert ours.run({"messages": messages, "documents": None, **variables}) == expected
