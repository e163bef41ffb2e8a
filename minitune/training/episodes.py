"""An agent's episodes as the trainer has them. A group is one tree, in which an episode may have several branches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean

from minitune.batch import Example
from minitune.scorers.transcript import ENDINGS, Transcript


@dataclass(frozen=True, eq=False)
class Played(Example):
    """A prompt's group. Its column `episode` says which of these each branch belongs to."""

    episodes: Sequence[Transcript] = ()


def as_played(prompt: Example, episodes: list[Transcript]) -> Played:
    numbers = [number for number, episode in enumerate(episodes) for _ in episode.branches]
    group = Played(**vars(prompt), episodes=episodes)
    return group.with_branches([branch for episode in episodes for branch in episode.branches]).with_columns(
        episode=[float(number) for number in numbers],
        stopped=[float(episodes[number].ending != "max_tokens") for number in numbers],
        log_probability=[value for episode in episodes for value in episode.log_probability],
    )


def by_episode(group: Example) -> list[list[Example]]:
    """Each episode's branches. A single answer is an episode of one."""
    if "episode" not in group.columns:
        return [[branch] for branch in group.branches]
    return [list(own) for _, own in groupby(group.branches, key=lambda branch: branch.columns["episode"])]


def one_example_each(group: Example) -> list[Example]:
    """For its episodes. Packing still shares their prompt, and can also cut a group that is too large for one pass."""
    examples = []
    for branches in by_episode(group):
        columns = {name: [branch.columns[name] for branch in branches] for name in group.columns}
        of_group = {name: value for name, value in group.columns.items() if not isinstance(value, list)}
        examples.append(replace(branches[0].with_branches(branches), columns=columns | of_group))
    return examples


def figures_of(episodes: Sequence[Transcript]) -> dict[str, float]:
    """To log."""
    figures = {
        "turns": fmean(episode.n_turns for episode in episodes),
        "tool_calls": fmean(episode.n_calls for episode in episodes),
        "tool_errors": fmean(episode.n_errors for episode in episodes),
    }
    return figures | {f"ended.{name}": fmean(episode.ending == name for episode in episodes) for name in ENDINGS}
