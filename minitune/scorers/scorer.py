"""A scorer judges answers that the model wrote. It is called as TRL calls a reward, so one function serves as both.

def has_no_digits(completions, **columns):
    return [not any(c.isdigit() for c in completion[0]["content"]) for completion in completions]
"""

import inspect
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from minitune.errors import RunError, UserError, counted, suggest
from minitune.scorers.builtin import BUILT_IN, Scores
from minitune.scorers.user_code import IN_PYTHON, Function, UserCode, described, start_async

ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "expected", "trainer_state", "log_extra", "log_metric")
GIVEN_IF_NAMED = ("parsed_calls", "expected_calls", "episodes")
NOT_COPIED = ("environments", "episodes")  # only an agent's answers have these
LARGEST = 1e30  # of a score, so that sums and squares of scores are finite
TAKEN_NAMES = ("loss", "perplexity", "accuracy", "token_accuracy", "balance_loss", "intervals")
LABEL_ACCURACY = "label_accuracy"
MACRO_F1 = "macro_f1"
OTHERS = "Your own is named as file.py:function, and a reward model by its folder or hub id."
REWARD = "reward"  # the weighted sum of grpo.rewards


class ScorerError(RunError):
    """A scorer raised, or returned something other than a score for each answer."""


@dataclass(frozen=True)
class TrainerState:
    """How far a run has come, under the names of transformers' class. Outside training, the numbers are 0."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    is_world_process_zero: bool = True  # rank 0 does all the scoring
    is_local_process_zero: bool = True


class Scored(NamedTuple):
    """What one scorer made of some answers."""

    scores: dict[str, Scores]  # its own under its name, and any that it logs under NAME.PART
    figures: dict[str, float]  # that it logs for the whole set


@dataclass(frozen=True)
class Scorer:
    """A function, and the name that its scores go by."""

    name: str
    function: Function

    def check_arguments(self, columns: Collection[str]) -> None:
        """Before any answer is written."""
        for parameter in inspect.signature(self.function).parameters.values():
            is_needed = parameter.default is parameter.empty
            is_one = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_one and is_needed and parameter.name not in (*ALWAYS_GIVEN, *GIVEN_IF_NAMED, *NOT_COPIED, *columns):
                raise UserError(
                    f"the scorer {self.name} takes `{parameter.name}`, which is no column of the data. "
                    f"{suggest(parameter.name, [*ALWAYS_GIVEN[:4], *columns])}"
                )

    def __call__(self, lists: Mapping[str, list[Any]], sources: Sequence[str], state: TrainerState) -> Scored:
        """`lists` have an entry for each source."""
        parts: dict[str, Scores] = {}
        figures = defaultdict[str, list[float]](list)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) == len(sources) and all(value is None or _is_score(value) for value in values):
                parts[f"{self.name}.{column}"] = [None if value is None else float(value) for value in values]

        def log_metric(name: str, value: Any) -> None:
            if _is_score(value):
                figures[f"{self.name}.{name}"].append(float(value))

        offered = {**lists, "log_extra": log_extra, "log_metric": log_metric, "trainer_state": state}
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        wanted = [name for name in offered if name in parameters or (takes_all and name not in GIVEN_IF_NAMED)]
        # A scorer may change what it is given.
        arguments = {name: offered[name] if name in NOT_COPIED else deepcopy(offered[name]) for name in wanted}
        try:
            returned = self.function(**arguments)
            if inspect.isawaitable(returned):
                returned = start_async(returned).result()
        except (Exception, SystemExit) as error:  # exit() would end the run as if all were well
            raise ScorerError(f"the scorer {self.name} raised {described(error)}. Mend it, and run again.") from error
        scores = {self.name: self._checked(returned, sources)} | parts
        return Scored(scores, {name: fmean(values) for name, values in figures.items()})

    def _checked(self, returned: Any, sources: Sequence[str]) -> Scores:
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(sources):
            what = counted(len(values), "value") if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            raise ScorerError(
                f"the scorer {self.name} returned {what} for {counted(len(sources), 'answer')}. "
                "Return a list with a number, or None, for each of `completions`."
            )
        for source, value in zip(sources, values, strict=True):
            if value is not None and not _is_score(value):
                raise ScorerError(
                    f"{source}: the scorer {self.name} returned {value!r:.40}. "
                    f"Return a finite number of at most {LARGEST:g} either way, or None."
                )
        return [None if value is None else float(value) for value in values]


def is_reward_model(setting: str) -> bool:
    """Whether a scorer's name is a folder or a hub id. Whoever calls `find_scorers` opens those."""
    file = setting.rpartition(":")[0]
    if setting in BUILT_IN or file == IN_PYTHON or ".py" in (file[-3:], setting[-3:]):
        return False
    return "/" in setting or os.path.isdir(setting)


def find_scorers(
    key: str,
    settings: Sequence[str],
    functions: Mapping[str, Function],
    are_rewards: bool = False,
    code: UserCode | None = None,
) -> list[Scorer]:
    """`settings` are the value of `key`. This runs any file that they name, unless `code` has run it."""
    code = code or UserCode()
    scorers: list[Scorer] = []
    for setting in settings:
        file, _, name = setting.rpartition(":")
        if setting in BUILT_IN or setting in functions:
            function = BUILT_IN.get(setting) or functions[setting]
            if is_reward_model(setting):
                name = re.sub(r"[^\w-]", "_", Path(setting).name)  # a dot would mark a part of a score
        elif file == IN_PYTHON or file.endswith(".py"):
            function = code.find(key, setting)
        else:
            raise UserError(f"{key} has {setting}. {suggest(setting, BUILT_IN)} {OTHERS}")

        if are_rewards and name in (*TAKEN_NAMES, REWARD):  # TRL's rewards must work as they are
            name = f"{name}_score"
        if name in TAKEN_NAMES or name in (other.name for other in scorers):
            raise UserError(f"{key}: another figure is called {name} already. Rename the function, or list it once.")
        scorers.append(Scorer(name, function))
    return scorers


def _is_score(value: Any) -> bool:
    try:
        return not isinstance(value, str | bytes) and math.fabs(value) <= LARGEST
    except (TypeError, ValueError, OverflowError):
        return False
