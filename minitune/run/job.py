"""Setting a run up: its data, its schedule, its scorers and its plan, all before any weight is fetched."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from minitune.agents.agent import Agent, find_agent
from minitune.allocator import is_out_of_memory
from minitune.config.settings import Config
from minitune.data.dataset import Dataset, find_sources, load_for
from minitune.data.encoder import Encoder
from minitune.data.preferences import advice_on_balance
from minitune.data.questions import find_questions
from minitune.data.rows.numbers import LABEL
from minitune.distributed.context_parallel import NO_IMAGES
from minitune.errors import RunError, UserError, counted, first_line, logger
from minitune.frozen.models import FrozenModels
from minitune.hardware import GIB, Hardware
from minitune.planner.plan import Plan, Planner, plan_as_before
from minitune.planner.planned_model import SAME_FILES, PlannedModel, agreed_plan, check_machine
from minitune.planner.workload import DataSample
from minitune.run.best import LOSS, Criterion
from minitune.run.folder import RunFolder
from minitune.run.fork import Fork
from minitune.scorers.judge import Judge, RewardJudge
from minitune.scorers.labels import Labels, find_labels
from minitune.scorers.scorer import LABEL_ACCURACY, MACRO_F1, REWARD, Scorer, find_scorers
from minitune.scorers.user_code import UserCode
from minitune.store import migrate
from minitune.store.changes import check_same_data, how_to_start_anew
from minitune.store.earlier import open_source
from minitune.store.files import tokenizer_hash
from minitune.training.objectives import choose_objective, preference, reward
from minitune.training.rewards import Rewards, find_rewards
from minitune.training.schedule import Schedule
from minitune.weights.new_tokens import UsedTokens

FIGURES = {"sft": (), "distill": (), "grpo": (REWARD,), "reward": reward.FIGURES}  # that eval.best may name


@dataclass(frozen=True)
class Job:
    """A run that is ready for its weights."""

    config: Config
    data: Dataset
    schedule: Schedule
    planned: PlannedModel
    judge: Judge | None  # of the held-out answers
    labels: Labels | None


def prepare(folder: RunFolder, fork: Fork) -> Job:
    # The settings, against this machine.
    config = folder.config
    ranks = folder.ranks
    hardware = check_machine(config, ranks)
    _check_trackers(config.train.report_to)
    objective = choose_objective(config, fork.objective, fork.advantages)

    # The small files: config.json, the tokenizer and the data. A mistake in a scorer's name is refused before that.
    with ranks.main_first():
        source = open_source(config)
        encoder = source.encoder(folder.started)
        frozen = FrozenModels.of(source, encoder)
        stops = source.stop_tokens(encoder.template)
        code = UserCode(fork.functions)
        agent = find_agent(config.sampled, code, encoder, stops)
        metrics, reward_scorers = _find_scorers(config, fork, code, frozen, agent)
        data = _load_data(folder, encoder, fork)
    ranks.check_same(data.hashes, "data", SAME_FILES)
    schedule = Schedule(config.train, data.train)
    folder.check_resumable(data, schedule.total)

    if data.images and frozen.teacher:
        frozen.teacher.check_sees_as_student()
    if data.images and config.train.context_parallel > 1:
        raise UserError(NO_IMAGES)

    # Whatever the scorers cannot do with this data is refused now.
    labels = None
    if config.eval.labels:  # they are saved with the run, as `auto` has found them
        labels = Labels(find_labels(config.eval.labels, data.train, encoder), encoder)
        config = folder.config = source.config = config.with_labels(labels.as_written)
    judge = _held_out_judge(config, data, metrics, reward_scorers, encoder, stops)
    if judge:
        judge.follow(schedule.total, schedule.per_epoch)
    rewards = None
    if reward_scorers:
        rewards = Rewards(reward_scorers, config.grpo.reward_weights, encoder, stops, ranks)
        rewards.check(data.train.one_of_each_kind()).follow(schedule.total, schedule.per_epoch)

    # The model, with no weights in it yet, and how it will fit in memory.
    model = source.set_up(hardware, ranks)
    frozen.set_up(hardware, ranks)
    sample = DataSample.of(schedule, data)
    if labels and judge:
        labels.check(judge.questions)
    if labels and judge and config.objective == "sft":  # whose loss can take the labels' tree for one more example
        sample = sample.with_held_out(labels.longest_tree(judge.questions))

    def planner(config: Config, hardware: Hardware) -> Planner:
        is_forked = fork.objective is not None
        traced = objective if is_forked else choose_objective(config, None)  # `advantages` gets only real rewards
        return Planner(config, model, sample, hardware, ranks, traced, is_forked, frozen)

    if folder.progress is None:
        folder.manifest = replace(folder.manifest, in_use=hardware.in_use, tokenizer=tokenizer_hash(encoder))
    plan = agreed_plan(plan_as_before(planner, config, hardware, folder.manifest.in_use), source, ranks, sample)
    used_tokens = UsedTokens.of_examples(data.train)
    planned = PlannedModel(
        source, encoder, model, plan, hardware, ranks, objective, used_tokens, rewards, frozen, agent
    )

    job = Job(config, data, schedule, planned, judge, labels)
    _announce(job)
    folder.create()
    return job


def check_finished(folder: RunFolder, fork: Fork) -> None:
    """A finished run stands for this command only if the data is still what it was trained on."""
    config = folder.config
    files_are_there = False
    try:
        hashes = migrate.data_hashes(folder.manifest, folder.checkpoints)
        source = open_source(config)
        for key in ("data.train", "data.eval"):
            find_sources(key, config.data)
        files_are_there = True
        encoder = source.encoder(folder.started)
        find_agent(config.sampled, UserCode(fork.functions), encoder, stops=[])  # whose prompts list its tools
        data = _load_data(folder, encoder, fork)
    except UserError as error:
        if files_are_there and not migrate.had_other_rules(folder.manifest):
            raise
        logger.warning(f"The data cannot be compared with what this run was trained on: {error}")
        return
    check_same_data(data, hashes, folder.files, config, migrate.had_other_rules(folder.manifest))


@contextmanager
def explaining_out_of_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        leaner = f"train.memory={0.9 * plan.peak_bytes / GIB:.3g}GiB" if plan.is_traced else "train.recompute=all"
        raise RunError(
            f"{first_line(error).split('. ')[0]}. The last checkpoint, if there is one, is whole. Run again with "
            f"{leaner} for a leaner layout, or lower train.micro_tokens."
        ) from None


def _load_data(folder: RunFolder, encoder: Encoder, fork: Fork) -> Dataset:
    config = folder.config
    try:
        return load_for(config, encoder, fork.columns)
    except UserError as error:
        if folder.progress and migrate.had_other_rules(folder.manifest):
            raise UserError(f"{error} {how_to_start_anew(folder.files, config)}") from None
        raise


def _check_trackers(names: tuple[str, ...]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise UserError(f"train.report_to has {name}, which is not installed. Run `pip install {name}`.")


def _find_scorers(
    config: Config, fork: Fork, code: UserCode, frozen: FrozenModels, agent: Agent | None
) -> tuple[list[Scorer], list[Scorer]]:
    """Those of eval.metrics, and those of grpo.rewards."""
    config.check_eval()
    is_grpo = config.train.objective == "grpo"
    rewards = find_rewards(config, code, frozen.reward_models, agent)
    if is_grpo and not rewards:
        raise UserError(
            "train.objective is grpo, and grpo.rewards is empty. "
            "Name a built-in scorer, such as number or exact_match, or your own, as file.py:function."
        )
    metrics = find_scorers("eval.metrics", config.eval.metrics, frozen.reward_models, is_grpo, code)

    # A fork's objective may log figures of its own, and a scorer's parts show only when it runs.
    if fork.objective is None:
        own_figures = FIGURES.get(config.train.objective, preference.FIGURES)
        names = [*own_figures, *(scorer.name for scorer in (*rewards, *metrics))]
        names += [LABEL_ACCURACY, MACRO_F1] if config.eval.labels else []
        criterion = Criterion.of(config.eval.best)
        replace(criterion, key=criterion.whole_key).check([LOSS, *(f"eval_{name}" for name in names)])
    return metrics, rewards


def _held_out_judge(
    config: Config, data: Dataset, metrics: list[Scorer], rewards: list[Scorer], encoder: Encoder, stops: list[int]
) -> Judge | None:
    if not data.eval or not (metrics or rewards or config.eval.labels):
        return None
    questions = find_questions(data.eval, encoder)
    if rewards:
        return RewardJudge(questions, rewards, config.grpo.reward_weights, metrics, encoder, stops)
    return Judge(questions, metrics, encoder, stops)


def _announce(job: Job) -> None:
    job.planned.announce(f", {counted(job.schedule.total, 'step')}, lr {job.schedule.peak_lr:g}")
    longest = job.data.longest
    with_answer = longest + (job.config.sampled.longest_answer if job.config.sampled else 0)
    max_positions = job.planned.model.spec.max_positions
    micro_tokens = job.planned.plan.layout.micro_tokens
    if with_answer > max_positions:
        has = "has" if with_answer == longest else "may come to have"
        logger.warning(
            f"The longest example {has} {with_answer:,} tokens, and the model was made for {max_positions:,}."
        )
    if job.config.train.micro_tokens != "auto" and longest > micro_tokens:
        logger.warning(
            f"train.micro_tokens is {micro_tokens:,} and the longest example has {longest:,} tokens. "
            "An example is never split, so longer ones run alone. Lower data.max_length to bound them."
        )
    if job.data.form == "labels":
        settings = job.config.preference
        advice = advice_on_balance(job.data.train.numbers(LABEL), settings.good_weight, settings.bad_weight)
        if advice:
            logger.warning(advice)
