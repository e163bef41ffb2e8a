"""A reward model as a scorer. It reads text, so it may have any tokenizer and template."""

from collections.abc import Mapping, Sequence

import torch

from minitune.config.settings import Config
from minitune.data.messages import Chat, Message, Text
from minitune.data.reward_encoder import RewardEncoder
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError
from minitune.frozen.model import FrozenModel
from minitune.hardware import detect
from minitune.scorers.builtin import last_answer
from minitune.scorers.scorer import is_reward_model
from minitune.training.objectives.reward import branch_rewards, reading_last_tokens

Turns = str | list[Message]


class RewardScorer(FrozenModel):
    """It is called as any scorer is. The answers to one prompt share its tokens."""

    def __init__(self, key: str, name: str, run: Config | None = None) -> None:
        super().__init__(key, name, run)
        self.device_setting = run.train.device if run else "auto"
        if self.source.spec.reward_head is None:
            raise UserError(
                f"{key}: {name} is no reward model. Name a ...ForSequenceClassification with one output, "
                "or a run whose train.objective was reward."
            )

    def __call__(self, prompts: Sequence[Turns], completions: Sequence[Turns]) -> list[float]:
        if self.ranks is None:  # outside a run, which loads it with its own model
            hardware = detect(self.device_setting)
            ranks = Ranks(torch.device(hardware.kind))
            self.set_up(hardware, ranks)
            self.load(ranks)

        assert isinstance(self.encoder, RewardEncoder)
        conversations = [self._conversation(*pair) for pair in zip(prompts, completions, strict=True)]
        examples = [self.encoder.whole(conversation, self.name) for conversation in conversations]
        for example in examples:
            self.encoder.check_in_vocabulary(int(example.tokens.max()), self.name)
        return [float(reward) for (reward,) in self.score(reading_last_tokens(examples), branch_rewards)]

    def _conversation(self, prompt: Turns, completion: Turns) -> Chat | Text:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        answer = last_answer(completion)  # any calls of a single turn are in it
        if self.encoder.template is None:
            return Text("\n\n".join(turn["content"] for turn in turns), answer)
        return Chat([*turns, {"role": "assistant", "content": answer}])


def open_reward_models(config: Config, scorers: Mapping[str, Sequence[str]]) -> dict[str, RewardScorer]:
    """Those among the scorers of each key, by name. One that is named twice is opened once."""
    keys = {name: key for key, names in scorers.items() for name in names if is_reward_model(name)}
    return {name: RewardScorer(key, name, config) for name, key in keys.items()}
