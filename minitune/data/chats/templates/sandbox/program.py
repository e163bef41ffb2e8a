"""Jinja, with the settings and helpers that chat templates are written for, and with a budget."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace

from minitune.data.chats.templates.marks import MarkedDict, MarkedList
from minitune.data.chats.templates.sandbox.budget import BUDGET, Budget
from minitune.data.chats.templates.sandbox.estimates import FILTERS, METHODS, OPERATORS, TESTS, width_in
from minitune.data.chats.templates.sandbox.hooks import AS_FILTERS, AddHooks, join_output, listed, made, with_charge
from minitune.errors import UserError, first_line

MOST_SOURCE = 200_000  # characters
QUICK_TESTS = ("defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "number", "true", "false")
MAKE_BYTES = ("encode", "to_bytes")  # of no use in a text, and with ways of their own to grow
DICT_ATTRIBUTES = frozenset(dir(dict))


class Program:
    """A template's source, compiled."""

    def __init__(self, source: str, name: str, now: datetime) -> None:
        if len(source) > MOST_SOURCE:
            raise UserError(
                f"{name}: the chat template has {len(source):,} characters, and the most is {MOST_SOURCE:,}. "
                "Shorten it, or set data.chat_template."
            )
        # Some templates wrap answers in {% generation %}, for trainers that need it. It writes nothing.
        source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)

        sandbox = _Sandbox(now)
        try:
            tree = sandbox.parse(source)
            self.names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}  # that it reads
            self.strings = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
            self.compiled = sandbox.from_string(AddHooks().visit(tree).set_environment(sandbox))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"{name}:{error.lineno}: the chat template is not valid Jinja ({error.message}). Mend it."
            ) from None
        except (RecursionError, SyntaxError, MemoryError, ValueError) as error:  # past the limits of Python's compiler
            raise UserError(
                f"{name}: the chat template cannot be compiled ({first_line(error)}). "
                "Simplify it, or set data.chat_template."
            ) from None
        self.compiled.globals = dict(self.compiled.globals)  # Jinja copies them for each render, slowly from a ChainMap

    def run(self, variables: dict[str, Any]) -> str:
        """May raise OverBudget, or whatever the template's own code does."""
        token = BUDGET.set(Budget(variables))
        try:
            return self.compiled.render(variables)
        finally:
            BUDGET.reset(token)


class _Sandbox(ImmutableSandboxedEnvironment):
    """The settings and helpers that transformers gives a template, and Jinja's hooks."""

    intercepted_binops = frozenset(OPERATORS)

    def __init__(self, now: datetime) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=["jinja2.ext.loopcontrols"])
        self.globals.update(raise_exception=_fail, strftime_now=now.strftime, namespace=_Namespace)
        del self.globals["lipsum"]  # random text, of any length
        self.filters["tojson"] = _to_json
        for name, function in self.filters.items():
            if name not in ("length", "count"):
                self.filters[name] = with_charge(function, FILTERS.get(name))
        for name, test in self.tests.items():
            if name not in QUICK_TESTS:
                self.tests[name] = with_charge(test, TESTS.get(name))  # type: ignore[arg-type]
        self.filters.update(AS_FILTERS)
        self.concat = join_output  # type: ignore[method-assign]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(function, Macro | LoopContext):
            estimate = METHODS.get(getattr(function, "__name__", ""))
            if estimate is not None:
                args = listed(args)
                options = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
                BUDGET.get().expect(estimate(function.__self__, *args, **options))
            elif isinstance(function, type):  # such as `cycler`, which keeps its arguments
                made(args)
        return made(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        BUDGET.get().expect(OPERATORS[operator](left, right))
        return made(self.binop_table[operator](left, right))

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and attribute not in DICT_ATTRIBUTES:
            return obj[attribute]  # as Jinja would find `message.role`, but only after an exception
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (str, LoopContext, _Namespace):  # the commonest, and none has a method that changes it
            return not attr.startswith("_") and not (attr in MAKE_BYTES and callable(value))
        if obj is dict:  # `dict.update(a, b)` would change `a`, which Jinja forbids only as `a.update(b)`
            return attr == "fromkeys"
        return attr not in MAKE_BYTES and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if super().wrap_str_format(value) is None:
            return None
        formatter = _Formatter(self)
        if value.__name__ == "format_map":
            return lambda fields: formatter.vformat(value.__self__, (), fields)
        return lambda *args, **fields: formatter.vformat(value.__self__, args, fields)


class _Formatter(SandboxedFormatter):
    """`str.format`, with each field charged before it is written."""

    def format_field(self, value: Any, format_spec: str) -> Any:
        budget = BUDGET.get()
        budget.spend(budget.size_of(value) + width_in(format_spec))
        return super().format_field(value, format_spec)


class _Namespace(Namespace):
    """It can change after it was measured, so its contents are never written out."""

    def __repr__(self) -> str:
        return "<Namespace>"


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    budget = BUDGET.get()
    if isinstance(indent, int):
        budget.expect(indent)
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None and separators is None:
        text = encoder.encode(value)
    else:  # each item is written with them, however long they are
        parts = []
        size = 0
        for part in encoder.iterencode(value):
            size += len(part)
            budget.expect(size)
            parts.append(part)
        text = "".join(parts)
    return text + value.mark if isinstance(value, MarkedDict | MarkedList) else text
