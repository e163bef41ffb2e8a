"""Another advantage for GRPO: learn from each group's best answers alone, and push none down.

    python examples/best_of_group.py quickstart-grpo [key=value ...]

That is rejection sampling, done afresh in every step. A group whose rewards are all equal still costs no training pass.
"""

import sys

import minitune


def best_of_group(rewards: list[float]) -> list[float]:
    return [float(min(rewards) < reward == max(rewards)) for reward in rewards]


if __name__ == "__main__":
    minitune.train(sys.argv[1], "output=runs/best-of-group", *sys.argv[2:], advantages=best_of_group)
