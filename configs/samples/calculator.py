"""The tool of gsm8k-agent.yaml. It takes two numbers and no expression, so nothing that a model writes is run."""

import operator
from typing import Literal

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(a: float, operation: Literal["+", "-", "*", "/"], b: float) -> str:
    """Works out one step of arithmetic.

    Args:
        a: The first number.
        operation: What to do with the two.
        b: The second number.
    """
    return f"{OPERATIONS[operation](float(a), float(b)):.12g}"
