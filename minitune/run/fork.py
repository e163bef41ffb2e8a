"""What a program has changed from outside the package. Each rank is a fresh process, so all of it is sent along."""

from dataclasses import dataclass, field

from torch import nn

from minitune.checks.patches import Patch, find_constants, find_patches
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, logger
from minitune.models.families import FAMILIES
from minitune.models.spec import Spec
from minitune.scorers.user_code import Passed
from minitune.store.files import name_of
from minitune.training.custom_optimizer import check_make_optimizer
from minitune.training.objective import Objective, checked_objective
from minitune.training.objectives.grpo import Advantages
from minitune.training.optimizer import MakeOptimizer


@dataclass(frozen=True)
class Fork:
    """The objective, optimizer and scorers passed in, and the patches and families of the process that did so."""

    objective: Objective | None = None
    make_optimizer: MakeOptimizer | None = None
    functions: Passed = field(default_factory=dict)  # scorers and tools
    advantages: Advantages | None = None
    patches: list[Patch] = field(default_factory=find_patches)
    constants: list[Patch] = field(default_factory=find_constants)
    families: dict[str, type[Spec]] = field(default_factory=FAMILIES.copy)

    def __post_init__(self) -> None:
        if self.objective is not None:
            checked_objective(self.objective)
        loss = self.objective.loss if self.objective else None
        if isinstance(loss, nn.Module) and any(parameter.requires_grad for parameter in loss.parameters()):
            logger.warning("The objective's own parameters are neither trained nor saved. Only the model's are.")
        if self.advantages is not None and not callable(self.advantages):
            raise UserError("advantages must be a function from a group's rewards to a number for each.")
        if self.make_optimizer is not None:
            check_make_optimizer(self.make_optimizer)

    def install(self, ranks: Ranks) -> None:
        if ranks.world_size == 1:  # this is the process that has them
            return
        FAMILIES.update(self.families)
        for patch in self.constants + self.patches:
            patch.apply()

    @property
    def columns(self) -> list[str]:
        return list(self.objective.columns) if self.objective else []

    @property
    def replaced(self) -> dict[str, str]:
        """The names of the parts that are not the usual ones."""
        usual = Objective()
        objective = self.objective or usual
        parts = {
            "objective": (objective.loss, usual.loss),
            "denominator": (objective.denominator, usual.denominator),
            "prepare": (objective.prepare, usual.prepare),
            "advantages": (self.advantages, None),
            "optimizer": (self.make_optimizer, None),
        }
        return {part: name_of(given) for part, (given, default) in parts.items() if given is not default}
