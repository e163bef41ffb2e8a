"""A trainer around a model that a test has built."""

from types import SimpleNamespace
from unittest.mock import patch

import torch

import minitune
from minitune.config.reader import read_config
from minitune.data.packing import Packing
from minitune.layers.experts import stack_adapters
from minitune.planner.layout import Layout
from minitune.planner.planned_model import PlannedModel
from tests.support import ON_CPU, ON_META


class Loaded(PlannedModel):
    def load(self, root, mesh, stacks_adapters):
        if stacks_adapters:
            stack_adapters(self.model)


def trainer_of(model, micro_tokens=2048, objective=None, ranks=ON_CPU, skip=False, make=None, **settings):
    """`settings` are keys of `train`, and `make` makes the optimizer."""
    config = read_config({"model": {"name": "unused"}, "train": settings}, needs_data=False)
    source = SimpleNamespace(config=config, stop_tokens=lambda template: [])
    layout, packing = Layout(micro_tokens, 0, False, "none"), Packing(micro_tokens, skip=skip)
    plan = SimpleNamespace(layout=layout, packing=packing, keeps_start=False)
    encoder, objective = SimpleNamespace(template=None), objective or minitune.Objective()
    return minitune.Trainer(Loaded(source, encoder, model, plan, None, ranks, objective, ([], [])), optimizer=make)


def take_step(trainer, examples, lr):
    return trainer.forward_backward(examples) | trainer.optim_step(lr)


class Recorder(torch.optim.SGD):
    """It keeps the gradients that it is given, by name."""

    def __init__(self, parameters, config):
        super().__init__(parameters)
        self.named = parameters.named

    def step(self):
        self.gradients = {name: parameter.grad for name, parameter in self.named.items()}


def step_on_meta(model, examples, micro_tokens, evaluate=False):
    """Any wait for the device raises, but for those that read the loss and the gradient's norm."""

    def ones(sums):
        return dict.fromkeys(sums, 1.0)

    trainer = trainer_of(model, micro_tokens, ranks=ON_META)
    with patch("minitune.distributed.ranks.to_host", ones), patch("minitune.training.optimizer.to_host", ones):
        metrics = trainer.forward_backward(examples)
        gradients = {parameter: parameter.grad for parameter in model.parameters()}
        trainer.optim_step(1e-3)
        if evaluate:
            trainer.evaluate(examples[:1])
    for parameter, gradient in gradients.items():  # for the test to look at
        parameter.grad = gradient
    return metrics


def before_each_step(monkeypatch, hook):
    """In a whole run, `hook` gets the number of each step just before the loop takes it."""
    forward_backward = minitune.Trainer.forward_backward

    def hooked(trainer, *arguments):
        hook(trainer.steps_done + 1)
        return forward_backward(trainer, *arguments)

    monkeypatch.setattr(minitune.Trainer, "forward_backward", hooked)
