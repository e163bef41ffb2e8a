"""A planner for a model that is only a config.json."""

import torch

from minitune.config.reader import read_config
from minitune.distributed.ranks import Ranks
from minitune.planner.plan import Planner
from minitune.planner.workload import DataSample
from minitune.training.objective import Objective
from minitune.weights.source import ModelSource
from tests.support.tiny import write_config


def planner_for(folder, shape, hardware, *settings, objective=None):
    write_config(folder, shape)
    config = read_config(None, [f"model.name={folder}", *settings], needs_data=False)
    model = ModelSource(config).set_up(hardware, None)
    ranks = Ranks(torch.device("cpu"), world_size=config.train.devices)
    sample = DataSample.assumed(config)
    return Planner(config, model, sample, hardware, ranks, objective or Objective(), is_forked=objective is not None)
