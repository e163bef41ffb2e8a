"""A template comes with a downloaded model, and may be made to run for ever or to fill the memory."""

import json
import subprocess
import sys
from datetime import datetime

import pytest

from minitune import UserError
from minitune.data.chats.templates.sandbox import budget
from minitune.data.chats.templates.sandbox.program import Program
from tests.data.helpers import chat, reader_for
from tests.data.templates import Writer, small
from tests.support import ROOT

BIG = "{% set big = 'x' * 1000000 %}"
HUGE = 5_000_000_000


def nested(body, over="range(99999)", depth=2):
    return f"{{% for _ in {over} %}}" * depth + body + "{% endfor %}" * depth


def doubling(expression, start="'xx'"):
    return f"{{% set ns = namespace(a={start}) %}}" + nested(f"{{% set a = ns.a %}}{{% set ns.a = {expression} %}}")


EXPRESSIONS = [
    *(f"'x' * {HUGE}", f"{HUGE} * [0]", f"(0,) * {HUGE}", f"2 ** {HUGE}", "9 ** (9 ** (9 ** 9))"),
    *(f"'x' | center({HUGE})", f"'x' | indent(width={HUGE}, first=true)", f"[1] | batch({HUGE}, 0) | list"),
    *(f"[1] | slice({HUGE}) | list", f"1 | round(-{HUGE})", f"[[1]] | tojson(indent={HUGE})"),
    *(f"'x'.{method}({HUGE})" for method in ("ljust", "rjust", "center", "zfill")),
    *(f"'\t'.expandtabs({HUGE})", f"('x' | attr('ljust'))({HUGE})", f"['x'] | map('center', {HUGE}) | list"),
    *(f"'%{HUGE}d' % 1", f"'%.{HUGE}f' | format(1)", f"'%*d' % ({HUGE}, 1)", f"'%(a){HUGE}d' % {{'a': 1}}"),
    *(f"'%{HUGE}d' is odd", f"'{{:{HUGE}}}'.format(1)", "'{:{}{}}'.format(1, '50000', '00000')"),
    *("('{0}' * 99999).format(big)", "big.replace('x', big)", "big | replace('', big)", "big.join(big)"),
    *("range(99999) | join(big)", "range(99999) | map('string') | join(big)", "big.translate({120: big})"),
    *("('\n' * 99999) | indent(big)", "range(99999) | list | tojson(separators=(big, big))", "[big] * 99999"),
    *("range(99999) | map(attribute='a', default=big) | sort", "{}.fromkeys(range(99999), big)"),
    *("big | wordwrap(1, wrapstring=big)", "big.strip('y' * 1000000 + 'x')", "([[0]] * 99999) | sum(start=[])"),
    *("(big | replace('x', 'f') | int(base=16)) // 3", "strftime_now(big)"),
]
OVER_A_LIMIT = [
    nested(""),
    nested("x"),
    nested("", "messages", depth=18).replace("messages", "(messages * 5)"),
    nested("{% for _ in range(99999) if false %}{% endfor %}", depth=1),
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f(a) %}{{ f(a ~ a) }}{% endmacro %}{{ f('x') }}",
    "{% macro f(n) %}{{ f(n - 1, varargs, varargs) if n else varargs }}{% endmacro %}{{ f(60) }}",
    BIG + "{% set text %}" + nested("{{ big }}") + "{% endset %}",
    BIG + "{% set list = [big] %}{% set text %}" + nested("{{ list }}") + "{% endset %}",
    BIG + "".join(f"{{% set v{n} = big[{n}:] %}}" for n in range(2000)),
    *(doubling(e) for e in ("a ~ a", "a + a", "[a, a] | join", "a | replace('x', 'xx')", "'%s%s' % (a, a)")),
    *(doubling(e) for e in ("[a, a]", "{'l': a, 'r': a}", "dict(l=a, r=a)", "cycler(a, a).items", "a | tojson")),
    doubling("a + a", "[0]"),
    doubling("a * a", "3"),
    *(f"{BIG}{{{{ {expression} }}}}" for expression in EXPRESSIONS),
    f"{{% set unused = 'x' | center({HUGE}) %}}",
    f"{{% autoescape 'x' | center({HUGE}) %}}{{% endautoescape %}}",
]
REFUSED_OTHERWISE = [
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    f"{{{{ range({HUGE}) | list }}}}",
    "{% set a = {} %}{{ dict.update(a, b=a) }}{{ 'x' | center(a) }}",
    f"{{{{ lipsum({HUGE}) }}}}",
    f"{{{{ (1).to_bytes({HUGE}, 'big') }}}}",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
    nested("", "messages", depth=40),
    "{{ 1 }}" * 100_000,
]
UNDER_A_CAP = """
import json, resource, sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from minitune.data.chats.templates.template import ChatTemplate
from minitune.data.chats.tokens.tokenizer import Tokenizer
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
    sources = OVER_A_LIMIT + REFUSED_OTHERWISE
    command = [sys.executable, "-c", UNDER_A_CAP, str(tiny)]
    done = subprocess.run(command, input=json.dumps(sources), capture_output=True, text=True, cwd=ROOT, check=True)
    wrong = {}
    for source, message in zip(sources, json.loads(done.stdout), strict=True):
        if "bad.jinja" not in message or ("past the limit" in message) != (source in OVER_A_LIMIT):
            wrong[source[:200]] = message
    assert not wrong


def test_steps_that_are_few_and_slow_run_out_of_time(monkeypatch, tmp_path):
    monkeypatch.setattr(budget, "MOST_SECONDS", 0.1)
    with pytest.raises(UserError, match=r"takes more than \d+ seconds"):
        Writer(tmp_path, BIG + nested("{% if 'xy' in big %}{% endif %}"))


def test_a_limit_stops_the_run_though_bad_rows_are_skipped(tmp_path):
    trap = "{% if messages[0].content == 'Go' %}{{ 'x' * 5000000 }}{% endif %}"
    reader = reader_for(tmp_path, chat_template=small(start=trap))
    with pytest.raises(UserError, match=r"rows.jsonl:2: the chat template in .* past the limit") as error:
        reader.read([chat("Hi", "Yes"), chat("Go", "Yes"), chat("Hi", "Yes")], bad_rows="skip")
    assert "bad_rows" not in str(error.value)


HARMLESS = r"""
{{ 1 + 2 + 3.5 }} {{ [1] + [2] + [3] }} {{ 'a' + 'b' ~ 1 ~ none ~ missing }} {{ 7 % 4 }} {{ 2 ** -1 }} {{ 5 - 1 }}
{{ '<' + ('<' | safe) + '<' }} {{ '%-4s|%05.1f' % ('a', 2) }} {{ '%s' | format(1) }} {{ '{:>4}{a}'.format(1, a=2) }}
{{ 'a\nb' | indent(2, true) }} {{ 'a' | center(5) }} {{ 'abc'[::-1] }} {{ 1.25 | round(1) }} {{ 'xax' | trim('x') }}
{{ messages | map(attribute='role') | join(', ') }} {{ '-'.join(messages | map(attribute='content')) }}
{{ messages | selectattr('role', 'in', ['user']) | list | tojson(indent=2, sort_keys=true) }}
{% for a, b in messages[0].items() if a != 'role' %}{{ loop.length }}{{ b.replace('H', 'h') }}{% else %}{% endfor %}
{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else loop.cycle(x, -x) }}{% endfor %}
{% for x in range(9) %}{% if x is odd %}{% continue %}{% elif x > 5 %}{% break %}{% endif %}{{ x }}{% endfor %}
{% macro f(a) %}{{ a }}{{ varargs }}{{ kwargs }}{{ caller() }}{% endmacro %}{% call f(1, 2, b=3) %}x{% endcall %}
{% set ns = namespace(a=[]) %}{% set a, b = 1, 2 %}{% set ns.a = ns.a + [a, b] %}{{ ns.a | sum }}
{% filter upper %}a{{ messages[0].role }}{% endfilter %}{% set t | trim %} a {% endset %}{{ t }}
{{ {'items': 1}.items() | list }} {{ [1, 2] | batch(1) | list }} {{ messages[0] | dictsort }}
"""


def test_the_budget_changes_nothing_that_a_template_writes():
    theirs = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    messages = chat("Hi", "Yes")["messages"]
    (expected,), _ = theirs([messages], chat_template=HARMLESS)
    assert Program(HARMLESS, "x", datetime.now()).run({"messages": messages}) == expected
