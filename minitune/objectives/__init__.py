"""Built-in objectives besides the default. They use nothing that a fork's cannot."""

from minitune.config import Config
from minitune.errors import UserError
from minitune.objectives.kto import KTO
from minitune.objectives.preference import pair_objective
from minitune.objectives.weighted import weighted_by
from minitune.training.objective import Objective


def choose_objective(config: Config, given: Objective | None) -> Objective:
    """The one that was passed to `minitune.train`, or else the one that the config asks for."""
    weight = config.data.weight
    name = config.train.objective
    if given is None and name == "kto":
        return KTO(config.preference, weight, config.data.max_length).objective
    if given is None and name != "sft":
        return pair_objective(name, config.preference, weight)
    if given is None:
        return Objective() if weight is None else weighted_by(weight)
    if weight is not None and weight not in given.columns:
        raise UserError(
            f"data.weight is set, and the objective that was passed in does not read {weight}. "
            f"Remove data.weight, or give the objective columns=[{weight!r}] and weight its loss there."
        )
    return given
