"""The hooks that charge a template's steps to its budget.

Jinja has a place for those of calls, filters and some operators. It has none for loops, `~`, slices or output, so the
template's syntax tree is rewritten to pass them through filters of ours. While a template is compiled there is no
budget, and each hook fails. Jinja then leaves the expression for later, instead of working it out as a constant.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import reduce, wraps
from types import GeneratorType
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from minitune.data.chats.templates.sandbox.budget import BUDGET, ITEM_SIZE
from minitune.data.chats.templates.sandbox.estimates import Estimate


class AddHooks(NodeTransformer):
    """Rewrites a syntax tree, so that what Jinja has no hook for goes through one of ours."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                parts = sum(len(output.nodes) for output in node.find_all(nodes.Output))  # that a pass may write
                node.body.insert(0, nodes.ExprStmt(_through(step, nodes.Const(None), nodes.Const(parts))))
                node.test = node.test and _through(step, node.test)
            case nodes.Output():
                node.nodes = [part if _is_charged(part) else _through(made, part) for part in node.nodes]
            case nodes.Add(left=nodes.Filter() as terms) if _is_through(add, terms):  # a + b + c is one step
                terms.args.append(node.right)
                return terms
            case nodes.Add():
                return _through(add, node.left, node.right)
            case nodes.Concat():
                return _through(concatenate, *node.nodes)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through(copied, node)
            case (
                nodes.List()
                | nodes.Dict()
                | nodes.Tuple(ctx="load")
                | nodes.Name(name="varargs" | "kwargs", ctx="load")
            ):
                return _through(made, node)
            case nodes.Compare(ops=[nodes.Operand(op="eq" | "ne", expr=nodes.Const())]):  # always quick
                return node
            case nodes.Compare() | nodes.Sub():
                return _through(step, node)
        return node


def _through(hook: Callable[..., Any], value: nodes.Node, *others: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, _name(hook), list(others), [], None, None, lineno=value.lineno)


def _is_through(hook: Callable[..., Any], node: nodes.Node) -> bool:
    return isinstance(node, nodes.Filter) and node.name == _name(hook)


def _is_charged(part: nodes.Node) -> bool:
    """A literal is not copied until the output is joined."""
    return isinstance(part, nodes.TemplateData | nodes.Const) or _is_through(add, part)


def _name(hook: Callable[..., Any]) -> str:
    return f"charge {hook.__name__}"  # no template can spell it


def step(value: Any, parts: int = 0) -> Any:
    BUDGET.get().spend(ITEM_SIZE * parts)
    return value


def made(value: Any) -> Any:
    budget = BUDGET.get()
    if type(value) is str:
        budget.spend(len(value))
    elif isinstance(value, GeneratorType):
        return _one_by_one(value)
    else:
        budget.spend(budget.size_of(value))
    return value


def _one_by_one(items: Iterable[Any]) -> Iterator[Any]:
    """A lazy filter's items, which are one value as far as the limits go."""
    budget = BUDGET.get()
    size = 0
    for item in items:
        size += ITEM_SIZE + budget.size_of(item)
        budget.expect(size)
        yield step(item)


def copied(part: Any) -> Any:
    BUDGET.get().spend(len(part) if isinstance(part, str) else ITEM_SIZE * len(part))
    return part


def add(*terms: Any) -> Any:
    budget = BUDGET.get()
    if set(map(type, terms)) == {str}:  # as most are
        budget.spend(sum(map(len, terms)))
        return "".join(terms)
    size = sum(map(budget.size_of, terms))
    budget.expect(size)
    total = reduce(operator.add, terms)
    if isinstance(total, list):
        budget.remember(total, size)
        size = ITEM_SIZE * len(total)  # its items are not copied
    budget.spend(size)
    return total


def concatenate(*parts: Any) -> str:
    budget = BUDGET.get()
    budget.spend(sum(map(budget.size_of, parts)))
    return "".join(map(str, parts))


def join_output(parts: Iterable[str]) -> str:
    parts = list(parts)
    BUDGET.get().spend(sum(map(len, parts)))
    return "".join(parts)


def with_charge(function: Callable[..., Any], estimate: Estimate | None) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja gives some filters its own state first

    @wraps(function)
    def charged(*args: Any, **kwargs: Any) -> Any:
        budget = BUDGET.get()
        if estimate is not None:
            args = listed(args)
            budget.expect(estimate(*args[first:], **kwargs))
        return made(function(*args, **kwargs))

    return charged


def listed(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """An estimate needs to know how many items there are."""
    return tuple([list(arg) if isinstance(arg, GeneratorType) else arg for arg in args])


AS_FILTERS = {_name(hook): hook for hook in (step, made, copied, add, concatenate)}
