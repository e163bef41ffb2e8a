"""How a model ranks the answers of preference data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from minitune.config import Config


@dataclass(frozen=True)
class Ranking:
    """The log-probability and the length of each wanted answer, and of each unwanted one. Pairs are in step."""

    chosen: Sequence[tuple[float, int]] = field(repr=False)
    rejected: Sequence[tuple[float, int]] = field(repr=False)
    are_pairs: bool

    def figures(self, config: Config, reference: "Ranking | None") -> dict[str, float]:
        """Rewards are as in metrics.jsonl, but KTO's are compared with 0. DPO's and KTO's need a `reference`."""
        figures = {}
        if self.are_pairs:
            pairs = zip(self.chosen, self.rejected, strict=True)
            figures["chosen_is_likelier"] = fmean(chosen[0] > rejected[0] for chosen, rejected in pairs)

        objective = config.train.objective
        beta = config.preference.beta_for(objective)
        if objective in ("orpo", "simpo"):
            chosen, rejected = ([beta * score / n for score, n in side] for side in (self.chosen, self.rejected))
        elif reference is not None:
            chosen = _rewards(self.chosen, reference.chosen, beta)
            rejected = _rewards(self.rejected, reference.rejected, beta)
        else:
            return figures

        if self.are_pairs:
            figures["reward_accuracy"] = fmean(one > other for one, other in zip(chosen, rejected, strict=True))
        else:
            figures["reward_accuracy"] = fmean([*(one > 0 for one in chosen), *(one < 0 for one in rejected)])
        if rejected:
            figures["reward_margin"] = fmean(chosen) - fmean(rejected)
        return figures


def _rewards(side: Sequence[tuple[float, int]], reference: Sequence[tuple[float, int]], beta: float) -> list[float]:
    return [beta * (score - at_start) for (score, _), (at_start, _) in zip(side, reference, strict=True)]
