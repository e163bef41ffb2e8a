"""An environment for an agent: find a secret number in as few guesses as it can.

    python examples/guess_the_number.py model.name=Qwen/Qwen3-0.6B data.template_vars.enable_thinking=false

Each episode has an instance of its own. Its public methods are the model's tools, but for `reset` and `get_reward`.
"""

import sys

import minitune


class GuessTheNumber:
    """The episodes of a group get the same row, and so the same secret."""

    def reset(self, secret: int, highest: int, **row: object) -> str:
        self.secret = secret
        self.guesses: list[int] = []
        return f" It is from 1 to {highest}."  # which is added to the prompt

    def guess(self, number: int) -> str:
        """Tries a number.

        Args:
            number: Your guess at the secret.
        """
        self.guesses.append(number)
        if number == self.secret:
            raise minitune.EndEpisode("Right!")
        return "Too low." if number < self.secret else "Too high."

    def get_reward(self) -> float:
        return 0.9 ** (len(self.guesses) - 1) if self.secret in self.guesses else 0.0


if __name__ == "__main__":
    games = [{"secret": secret, "highest": highest} for highest in range(8, 33) for secret in range(1, highest + 1)]
    rows = [{"prompt": "Find my secret number."} | game for game in games]
    config = {"train": {"objective": "grpo"}, "grpo": {"max_tokens": 64, "max_result_tokens": 32}}
    minitune.train(config, "output=runs/guess-the-number", *sys.argv[1:], data=rows, environment=GuessTheNumber)
