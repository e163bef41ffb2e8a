"""YAML, with limits. An alias repeats a whole value, so a few lines can stand for more text than any machine holds."""

from typing import Any

import yaml

DEEPEST = 32  # levels of lists and mappings
LARGEST = 2**22  # characters, with every alias written out


class LimitError(yaml.MarkedYAMLError):
    """The YAML is valid, and too deep or too large."""


class BoundedLoader(yaml.SafeLoader):
    """PyYAML's safe loader, which stops as soon as a limit is passed."""

    def __init__(self, text: str) -> None:
        if len(text) > LARGEST:
            raise LimitError(problem=f"it has more than {LARGEST:,} characters")
        super().__init__(text)
        self.depth = 0  # of the node that is being read
        self.size = 0  # of all that was read so far
        self.extents: dict[yaml.Node, tuple[int, int]] = {}  # a finished node -> its size, and the levels within it

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node | None:
        start = self.peek_event()
        self._check(self.depth, start)
        self.depth += 1
        size_before = self.size
        node = super().compose_node(parent, index)
        self.depth -= 1
        assert node is not None

        if isinstance(start, yaml.AliasEvent):
            size, levels = self.extents.get(node, (0, DEEPEST + 1))  # an alias within its own value has no end
            self.size += size
        else:
            self.size += 1 + len(node.value)
            levels = max((1 + self.extents[child][1] for child in _children(node)), default=0)
            self.extents[node] = (self.size - size_before, levels)
        self._check(self.depth + levels, start)
        return node

    def _check(self, depth: int, event: yaml.Event) -> None:
        if depth > DEEPEST:
            raise LimitError(problem=f"it nests more than {DEEPEST} levels deep", problem_mark=event.start_mark)
        if self.size > LARGEST:
            problem = f"with its aliases written out, it has more than {LARGEST:,} characters"
            raise LimitError(problem=problem, problem_mark=event.start_mark)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []
