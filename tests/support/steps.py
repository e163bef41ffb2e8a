"""The training loop, a step at a time."""

from unittest.mock import patch

from minitune.config import TrainConfig
from minitune.data.packing import Packing
from minitune.training import loop, totals
from minitune.training.evaluation import evaluate
from minitune.training.objective import Learner, Objective
from minitune.training.optimizer import Optimizer
from minitune.training.schedule import Step
from tests.support import ON_CPU, ON_META


class Stepper:
    def __init__(self, model, micro_tokens=2048, objective=None, ranks=ON_CPU, **config):
        self.learner = Learner(model, objective or Objective())
        self.optimizer = Optimizer(model, TrainConfig(**config), ranks)
        self.packing, self.ranks = Packing(micro_tokens), ranks

    def take_step(self, step):
        ((_, metrics),) = loop.train(self.learner, self.optimizer, [step], self.packing, self.ranks)
        return metrics

    def evaluate(self, examples):
        return evaluate(self.learner, examples, self.packing, self.ranks)


def step_on_meta(model, examples, micro_tokens, evaluate=False):
    """Any wait for the device raises, but for the one that reads the loss."""
    stepper = Stepper(model, micro_tokens, ranks=ON_META)
    with patch.object(totals, "to_host", lambda sums: dict.fromkeys(sums, 1.0)):
        metrics = stepper.take_step(Step(1, examples, 1e-3, 0))
        if evaluate:
            stepper.evaluate(examples[:1])
    return metrics


def before_each_step(monkeypatch, hook):
    """In a whole run, `hook` gets the number of each step just before the loop takes it."""

    def train(learner, optimizer, steps, *others):
        steps = list(steps)
        taken = loop.train(learner, optimizer, steps, *others)
        for step in steps:
            hook(step.number)
            yield next(taken)

    monkeypatch.setattr("minitune.runs.run.train", train)
