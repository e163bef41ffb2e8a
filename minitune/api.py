"""The Python API: the commands, as functions, and the types that forks need. docs/python.md describes it."""

import gc
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from minitune.agents.schema import tool_schema as tool_schema
from minitune.agents.toolbox import EndEpisode as EndEpisode
from minitune.batch import Batch as Batch
from minitune.batch import Example as Example
from minitune.config import TrainConfig as TrainConfig
from minitune.config.reader import read_config
from minitune.data.files.in_memory import write_rows
from minitune.errors import UserError, suggest
from minitune.frozen.reward_scorer import RewardScorer
from minitune.inference.model import Model
from minitune.layers.experts import RoutedExperts as RoutedExperts
from minitune.layers.linear import Linear as Linear
from minitune.layers.linear import project as project
from minitune.layers.lora import LoRA as LoRA
from minitune.models.block import MLP as MLP
from minitune.models.block import Attention as Attention
from minitune.models.block import Block as Block
from minitune.models.context import BlockOutput as BlockOutput
from minitune.models.context import Context as Context
from minitune.models.decoder import Decoder as Decoder
from minitune.models.families import register_family as register_family
from minitune.models.families.llama import LlamaSpec as LlamaSpec
from minitune.models.fields import Fields as Fields
from minitune.models.rotary import Rotary as Rotary
from minitune.models.spec import ModuleNames as ModuleNames
from minitune.models.spec import Spec as Spec
from minitune.ops.attention import attention as attention
from minitune.ops.backend import Backend as Backend
from minitune.ops.rmsnorm import RMSNorm as RMSNorm
from minitune.ops.rope import rope as rope
from minitune.run.fork import Fork
from minitune.run.loop import run
from minitune.run.saver import OnStep
from minitune.scorers.builtin import BUILT_IN
from minitune.scorers.scorer import is_reward_model
from minitune.scorers.user_code import Function, as_overrides, without_functions
from minitune.trainer import Trainer as Trainer
from minitune.training.objective import Objective
from minitune.training.objectives.grpo import Advantages
from minitune.training.optimizer import MakeOptimizer
from minitune.training.optimizer import Parameters as Parameters
from minitune.training.policy import Policy as Policy
from minitune.training.schedule import Schedule as Schedule


def train(
    config: str | Path | Mapping[str, Any],
    *overrides: str,
    restart: bool = False,
    objective: Objective | None = None,
    optimizer: MakeOptimizer | None = None,
    data: Iterable[Mapping[str, Any]] | None = None,
    eval_data: Iterable[Mapping[str, Any]] | None = None,
    on_step: OnStep | None = None,
    metrics: Sequence[str | Function] | None = None,
    rewards: Sequence[str | Function] | None = None,
    advantages: Advantages | None = None,
    tools: Sequence[str | Function] | None = None,
    environment: str | Function | None = None,
) -> Path:
    """Trains or resumes, and returns the run's folder. `config` is a YAML file, a recipe's name, or a dict.

    `data` and `eval_data` are rows in memory, in place of data.train and data.eval. `on_step` gets each step's line of
    metrics.jsonl. `metrics` and `rewards` are scorers, in place of eval.metrics and grpo.rewards, which in a dict may
    hold functions too. `advantages` turns the rewards of one of GRPO's groups into a number for each. `tools` and
    `environment` are an agent's, in place of grpo.tools and grpo.environment.
    """
    arguments = {"eval.metrics": metrics, "grpo.rewards": rewards, "grpo.tools": tools, "grpo.environment": environment}
    config, in_config = without_functions(config, arguments)
    named, passed = as_overrides(arguments)
    overrides += tuple(named)
    fork = Fork(objective, optimizer, in_config | passed, advantages)
    if on_step is not None and not callable(on_step):
        raise UserError(f"on_step is a {type(on_step).__name__}. Pass a function that takes a dict, such as print.")

    # Rows in memory become a file, which every rank can read, and which takes the way that all data takes.
    with tempfile.TemporaryDirectory(prefix="minitune-") as folder:
        if data is not None:
            overrides += (f"data.train={write_rows(data, 'data', Path(folder))}",)
        if eval_data is not None:
            overrides += (f"data.eval={write_rows(eval_data, 'eval_data', Path(folder))}",)
        settings = read_config(config if isinstance(config, Mapping) else Path(config), overrides)
        try:
            run(settings, restart, fork, on_step)
        finally:
            gc.collect()  # in a notebook, the next cell needs the GPU's memory
    return Path(settings.output).expanduser()


def load(
    name: str | Path,
    *overrides: str,
    tools: Sequence[str | Function] | None = None,
    environment: str | Function | None = None,
) -> Model:
    """A run's folder, finished or stopped, a checkpoint, an adapter's folder, or any model.

    With `tools` or an `environment` it is an agent, and its answers are whole episodes.
    """
    named, passed = as_overrides({"grpo.tools": tools, "grpo.environment": environment})
    return Model(name, [*overrides, *named], passed)


def scorer(name: str | Path) -> Function:
    """A built-in scorer or a reward model, as a function: `scorer("number")(completions=[...], expected=[...])`."""
    name = str(name)
    if is_reward_model(name):
        return RewardScorer("scorer", name)
    if name not in BUILT_IN:
        raise UserError(f"there is no scorer {name}. {suggest(name, BUILT_IN)}")
    return BUILT_IN[name]
