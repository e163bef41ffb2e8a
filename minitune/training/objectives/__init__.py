"""Built-in objectives besides the default. They use nothing that a fork's cannot."""

from minitune.config import Config
from minitune.config.row_forms import ROW_FORMS
from minitune.errors import UserError
from minitune.training.objective import Objective
from minitune.training.objectives.distill import Distillation
from minitune.training.objectives.grpo import GRPO, Advantages, centred, normalised
from minitune.training.objectives.kto import KTO
from minitune.training.objectives.preference import pair_objective
from minitune.training.objectives.reward import reward_objective
from minitune.training.objectives.weighted import weighted_by


def choose_objective(config: Config, given: Objective | None, advantages: Advantages | None = None) -> Objective:
    """The one that was passed to `minitune.train`, or else the one that the config asks for."""
    name = config.train.objective
    weight = config.data.weight
    if advantages is not None and (name != "grpo" or given is not None):
        raise UserError("advantages is a part of the built-in GRPO. Set train.objective=grpo, and pass no objective.")
    if given is not None:
        _check(given, config.objective, weight)
        return given
    if name == "sft":
        return Objective() if weight is None else weighted_by(weight)
    if name == "kto":
        max_length = None if config.data.max_length == "auto" else config.data.max_length
        return KTO(config.preference, weight, max_length).objective
    if name == "grpo":
        usual = normalised if config.grpo.scale_rewards else centred
        return GRPO(config.grpo, advantages or usual, weight).objective
    if name == "distill":
        return Distillation(config.distill, weight).objective
    if name == "reward":
        return reward_objective(weight)
    return pair_objective(name, config.preference, weight)


def _check(given: Objective, name: str, weight: str | None) -> None:
    if weight is not None and weight not in given.columns:
        raise UserError(
            f"data.weight is set, and the objective that was passed in does not read {weight}. "
            f"Remove data.weight, or give the objective columns=[{weight!r}] and weight its loss there."
        )
    if ROW_FORMS[name] == "prompts" and given.prepare is None:
        raise UserError(
            f"train.objective is {name}, so the examples are prompts with nothing to learn. "
            "Give the objective a prepare stage that calls policy.sample."
        )
