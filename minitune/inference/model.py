"""A run or a model, ready to use. This is what `minitune.load` returns, and what the commands call."""

import math
import shlex
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from minitune.agents.agent import find_agent
from minitune.batch import Example
from minitune.config import DataConfig, Source
from minitune.config.reader import read_config
from minitune.data.cache import Examples
from minitune.data.dataset import load_for, load_held_out
from minitune.data.files.in_memory import write_rows
from minitune.data.prompts import Images, Prompt, Prompts, Tools
from minitune.data.questions import Question, find_questions
from minitune.data.report import describe
from minitune.data.typed_columns import Columns
from minitune.errors import RunError, UserError, logger
from minitune.export.folder import export
from minitune.export.gguf.options import Options, choose_type
from minitune.frozen.reward_scorer import open_reward_models
from minitune.image_ids import is_image
from minitune.inference.scores import Scores, score
from minitune.inference.stages import Stage, Stages
from minitune.io.process import raising_on_signals
from minitune.models.reward_model import WRITES_NO_TEXT
from minitune.sampling.draw import Sampling
from minitune.sampling.sampler import Drawn, whole_answers
from minitune.scorers.judge import Judge, Written, means_of
from minitune.scorers.labels import Choice, Labels, find_labels
from minitune.scorers.scorer import Scorer, find_scorers
from minitune.scorers.transcript import Transcript
from minitune.scorers.user_code import Function, Passed, UserCode, as_settings
from minitune.store.migrate import had_other_rules
from minitune.store.origin import find_origin
from minitune.trainer import Trainer

Data = str | Path | Iterable[Mapping[str, Any]]  # a file, or rows


class Model:
    """A trained run, an adapter or a plain model, to generate with, evaluate or export."""

    def __init__(self, name: str | Path, overrides: Sequence[str] = (), functions: Passed | None = None) -> None:
        """No weight is read until one is needed."""
        self.origin = find_origin(str(name), overrides)
        source = self.origin.source
        self.config = source.config
        self.tokenizer = source.tokenizer
        self.encoder = source.encoder(self.origin.now)
        self.prompts = Prompts(self.config.data, self.encoder, self.origin.prompts)
        of_template = [one for one in overrides if one.startswith("data.template_vars")]
        asked = read_config({"model": {"name": str(name)}}, of_template, needs_data=False).data.template_vars
        self.prompts.switches = {name: on for name, on in self.prompts.switches.items() if name not in asked}
        self.is_reward_model = source.spec.reward_head is not None
        self.stops = source.stop_tokens(self.encoder.template)
        self._code = UserCode(functions)
        self.agent = None
        if not self.origin.unasked_tools:
            self.agent = find_agent(self.config.grpo, self._code, self.encoder, self.stops)
            self.prompts.typed.keeps_others = self.config.grpo.environment is not None
        self.stages = Stages(self.origin, self.encoder)

    def generate(self, prompt: Prompt, **options: Any) -> str:
        """The answer, without its stop token. The options are `stream`'s."""
        return "".join(self.stream(prompt, **options))

    def stream(
        self,
        prompt: Prompt,
        *,
        columns: Columns | None = None,
        tools: Tools | None = None,
        images: Images = (),
        base: bool = False,
        **sampling: Any,
    ) -> Iterator[str]:
        """The answer in pieces, as they are written. `sampling` takes max_tokens, temperature, top_k, top_p and seed.

        `columns` are those of data.prompt and data.system, by name.
        """
        (question,) = self.questions([prompt], columns, tools, images)
        return self.stream_from(question, Sampling(**sampling), "base" if base else "tuned")

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        columns: Columns | None = None,
        tools: Tools | None = None,
        images: Images = (),
        base: bool = False,
        log_probabilities: bool = False,
        **sampling: Any,
    ) -> list[Any]:
        """An answer to each, written together. With `log_probabilities`, each is a pair: the text, and its tokens'."""
        settings = Sampling(**sampling)
        stage: Stage = "base" if base else "tuned"
        questions = self.questions(prompts, columns, tools, images)
        if self.labels and not log_probabilities:
            return [choice.label for choice in self.choose_labels(questions, stage)]
        if self.agent and not log_probabilities:
            return [episode.answer for episode in self.play(questions, settings, stage)]
        encoded = [question.tokens for question in questions]
        if not encoded:  # so that no weight is read
            return []
        drawn: list[list[Drawn]] = [[] for _ in encoded]
        for one in self.write(encoded, settings, stage):
            drawn[one.sequence].append(one)
        texts = [self.text_of(prompt, [one.token for one in own]) for prompt, own in zip(encoded, drawn, strict=True)]
        if not log_probabilities:
            return texts
        return [(text, [one.log_probability for one in own]) for text, own in zip(texts, drawn, strict=True)]

    def episodes(
        self, prompts: Iterable[Prompt], *, columns: Columns | None = None, base: bool = False, **sampling: Any
    ) -> list[Transcript]:
        """An agent's, one for each prompt. Each has its `messages`, its `ending` and its `answer`."""
        return self.play(self.questions(prompts, columns), Sampling(**sampling), "base" if base else "tuned")

    def classify(
        self,
        prompts: Iterable[Prompt],
        *,
        columns: Columns | None = None,
        tools: Tools | None = None,
        base: bool = False,
    ) -> list[tuple[str, float]]:
        """For each prompt, the likeliest of eval.labels, and its confidence."""
        choices = self.choose_labels(self.questions(prompts, columns, tools), "base" if base else "tuned")
        return [(choice.label, choice.confidence) for choice in choices]

    def full_prompt(self, prompt: Prompt, *, columns: Columns | None = None, tools: Tools | None = None) -> str:
        """All that `generate` gives the model, turn markers included. No weight is read."""
        return self.tokenizer.decode(self.prompts.encode(prompt, columns, tools=tools))

    def evaluate(
        self,
        data: Data | None = None,
        *,
        base: bool = False,
        start: bool = False,
        metrics: Sequence[str | Function] | None = None,
    ) -> Scores:
        """On the run's held-out examples, or on `data`. `base` is the raw model, and `start` that as the run began.

        `metrics` are scorers, in place of eval.metrics.
        """
        if base and start:
            raise UserError("evaluate: base and start are two models. Ask for one at a time.")
        stage: Stage = "tuned"
        if start and self.origin.start:
            stage = "start"
        elif base or start:
            stage = "base"
        scorers = self.scorers(metrics)
        with tempfile.TemporaryDirectory(prefix="minitune-") as folder:
            file = data if data is None or isinstance(data, str | Path) else write_rows(data, "data", Path(folder))
            examples = self.held_out(file, with_rows=bool(scorers or self.config.eval.labels))
            judge = self.judge(examples, scorers)
            reference = None
            if stage == "tuned" and self.origin.base and self.config.train.objective in ("dpo", "kto"):
                reference = self.score(examples, "start" if self.origin.start else "base")
            return self.with_preference(self.score(examples, stage, judge), reference)

    def export(
        self,
        to: str | Path,
        *,
        base: str = "trained",
        overwrite: bool = False,
        type: str | None = None,
        adapter: bool = False,
        check: bool = True,
    ) -> Path:
        """A merged Hugging Face checkpoint, or if `to` ends in .gguf, a file for llama.cpp and Ollama.

        After QLoRA, `base` is the 4-bit one as `trained`, or its `original`. The last three are for a GGUF: its number
        type, whether it is the adapter alone, and whether llama.cpp is run on it.
        """
        to = Path(to).expanduser()
        asks_for_gguf = type is not None or adapter
        is_gguf = to.suffix.lower() == ".gguf" and (asks_for_gguf or not to.is_dir())
        if asks_for_gguf and not is_gguf:
            raise UserError(f"--type and --adapter are for a GGUF, and --to is {to}. Name a file that ends in .gguf.")
        with raising_on_signals():  # so that no half-written file and no llama-server outlives this
            if not is_gguf:
                return export(self.origin, self.prompts, self.stops, to, base, overwrite)
            options = Options(choose_type(type, adapter), base, overwrite, adapter, check)
            from minitune.export.gguf.export import export_gguf  # the gguf package is an extra

            export_gguf(self.origin, self.prompts, self.stops, self._examples_to_check, to, options)
        return to

    # What the commands call.

    def questions(
        self, prompts: Iterable[Prompt], columns: Columns | None, tools: Tools | None = None, images: Images = ()
    ) -> list[Question]:
        """Each keeps its columns, for an environment's `reset`."""
        if isinstance(prompts, str | Mapping):
            raise UserError("generate_many and classify take a list of prompts. For one, call generate.")
        if self.agent and tools:
            raise UserError("`tools` lists tools that are not run, and this model has grpo.tools. Leave one out.")
        asked = [self.prompts.question(prompt, columns, tools=tools, images=images) for prompt in prompts]
        return [replace(question, columns={**(columns or {}), **question.columns}) for question in asked]

    def held_out(self, file: str | Path | None, with_rows: bool = False) -> Examples:
        examples = self._examples(file, with_rows)
        if not file and self.config.data.eval is None:
            logger.warning("No data was held out, so these scores are on the training data. Name a file with --data.")
        logger.info("\n".join(describe("eval", examples, with_notes=True)))
        return examples

    def judge(self, examples: Examples, scorers: list[Scorer]) -> Judge | None:
        if self.config.eval.labels == "auto" and not self.config.data.train:  # there are only these answers to go by
            self.labels = Labels(find_labels("auto", examples, self.encoder), self.encoder)
        if self.is_reward_model and (scorers or self.labels):
            raise UserError(WRITES_NO_TEXT)
        if not (scorers or self.labels):
            if examples.form == "prompts":
                raise UserError(
                    "prompts have no loss, so they need a scorer. Name one in eval.metrics=..., such as a reward."
                )
            return None
        questions = find_questions(examples, self.encoder)
        if self.labels:
            self.labels.check(questions)
        return Judge(questions, scorers, self.encoder, self.stops)

    def score(self, examples: Examples, stage: Stage, judge: Judge | None = None) -> Scores:
        trainer = self.stages.trainer(stage)
        with self.stages.as_stage(stage, trainer)():
            scores = score(trainer, examples)
        if scores.examples and not math.isfinite(scores.loss):
            source = next(source for source, loss in scores.examples if not math.isfinite(loss))
            raise self.stages.not_finite(f"loss on {source} is", stage)
        if judge is None:
            return scores

        if self.labels:
            answers = judge.judge_labels(list(self.choose_labels(judge.questions, stage, trainer)))
        else:
            prompts = [question.tokens for question in judge.questions]
            sampling = Sampling(judge.max_tokens(self.config.eval.max_tokens))
            sampler = self.stages.sampler(stage, trainer)
            written: Sequence[Written]
            if self.agent:
                written = self.agent.play(sampler, judge.questions, sampling)
            else:
                written = list(whole_answers(sampler.generate(prompts, self.stops, sampling), len(prompts)))
            if self.stages.reward_models:  # which may not be loaded yet
                self.stages.drop_copies()
            answers = judge.judge(written)
        metrics = {name: mean.value for name, mean in means_of(answers).items()}
        return replace(scores, metrics=metrics, answers=tuple(answers))

    @cached_property
    def labels(self) -> Labels | None:
        """A run has saved those that `auto` found."""
        setting = self.config.eval.labels
        if setting == "auto":
            if not self.config.data.train:
                raise UserError("eval.labels is auto, and there is no data.train to find them in. List them.")
            examples = load_for(self.config, self.encoder).train
            return Labels(find_labels(setting, examples, self.encoder), self.encoder)
        return Labels(setting, self.encoder) if setting else None

    def choose_labels(
        self, questions: Sequence[Question], stage: Stage, trainer: Trainer | None = None
    ) -> Iterator[Choice]:
        if self.labels is None:
            raise UserError("this model has no labels to choose from. Load it with eval.labels=[...].")

        def log_probabilities(trees: Sequence[Example]) -> list[list[float]]:
            loaded = trainer or self.stages.trainer(stage)
            with self.stages.as_stage(stage, loaded)():
                return loaded.log_probabilities(trees)

        return self.labels.choose(questions, log_probabilities)

    def with_preference(self, scores: Scores, reference: Scores | None) -> Scores:
        """`reference` are those of the model as the run began."""
        if scores.ranking is None:
            return scores
        return replace(scores, preference=scores.ranking.figures(self.config, reference.ranking if reference else None))

    def write(self, prompts: Sequence[list[int]], sampling: Sampling, stage: Stage) -> Iterator[Drawn]:
        """The answers' tokens. Adapters are on again between tokens, so two calls may be interleaved."""
        if self.is_reward_model:
            raise UserError(WRITES_NO_TEXT)
        self._check_tools_are_named()
        spec = self.origin.source.spec
        longest = max(map(len, prompts), default=0)
        if longest > spec.max_positions:
            logger.warning(f"A prompt has {longest:,} tokens, and the model was made for {spec.max_positions:,}.")
        if len(prompts) > 1:  # their KV cache comes before another stage's copies
            self.stages.drop_copies(but=stage)
        return self.stages.sampler(stage, self.stages.trainer(stage)).generate(prompts, self.stops, sampling)

    def play(
        self, questions: Sequence[Question], sampling: Sampling, stage: Stage, environment: Any = None
    ) -> list[Transcript]:
        self._check_tools_are_named()
        if self.agent is None:
            raise UserError("this model has no tools. Load it with tools=[...] or environment=....")
        sampler = self.stages.sampler(stage, self.stages.trainer(stage))
        return self.agent.play(sampler, questions, sampling, environment=environment)

    def _check_tools_are_named(self) -> None:
        if self.origin.unasked_tools:
            raise UserError(
                "this run is an agent's, and a run's own code is not run unless it is named again. If you trust it, "
                f"add {shlex.join(self.origin.unasked_tools)}. To go without, add grpo.tools=[] grpo.environment=null."
            )

    def stream_from(self, question: Question, sampling: Sampling, stage: Stage) -> Generator[str, None, list[int]]:
        """Returns the answer's tokens."""
        if self.labels:
            (choice,) = self.choose_labels([question], stage)
            yield choice.label
            return choice.tokens
        if self.agent:
            (episode,) = self.play([question], sampling, stage)
            yield episode.answer
            return episode.tokens

        prompt = question.tokens
        ids = []
        shown = 0
        for drawn in self.write([prompt], sampling, stage):
            ids.append(drawn.token)
            text = self.text_of(prompt, ids)
            if not text.endswith("\ufffd"):  # half a character waits for its other bytes
                yield text[shown:]
                shown = len(text)
        yield self.text_of(prompt, ids)[shown:]
        return ids

    def text_of(self, prompt: list[int], ids: list[int]) -> str:
        return self.tokenizer.decode_after(prompt, [token for token in ids if token not in self.stops])

    def scorers(self, metrics: Sequence[str | Function] | None = None) -> list[Scorer]:
        self._check_tools_are_named()
        if metrics is not None:
            return self._find_scorers("metrics", *as_settings(metrics))
        if self.origin.unasked_scorers:
            logger.warning(
                "A run's own code is not run unless it is named again, so its scorers are left out: "
                f"{', '.join(self.origin.unasked_scorers)}. Name them in eval.metrics=..., as file.py:function."
            )
        return self._find_scorers("eval.metrics", self.config.eval.metrics, {})

    def _find_scorers(self, key: str, names: Sequence[str], functions: dict[str, Function]) -> list[Scorer]:
        self.stages.reward_models = open_reward_models(self.config, {key: names})
        scorers = find_scorers(key, names, {**functions, **self.stages.reward_models}, code=self._code)
        return scorers + self.agent.toolbox.scorers if self.agent else scorers

    def _examples(self, file: str | Path | None, with_rows: bool = False) -> Examples:
        manifest = self.origin.manifest
        columns = manifest.columns if manifest else []
        split_by_rows = manifest is not None and had_other_rules(manifest)
        settings = self._settings_to_score(file)
        objective = self.config.objective
        if self.is_reward_model:
            objective = "reward"
        elif self.agent:
            objective = "grpo"
        elif objective == "sft" and settings.chosen is not None:  # a model that has left its run knows only its mapping
            objective = "dpo"
        elif objective == "sft" and self.origin.settings and self.origin.settings.has_only_prompts(settings):
            objective = "grpo"
        seed = self.config.train.seed
        return load_held_out(settings, self.encoder, seed, objective, columns, with_rows, split_by_rows)

    def _examples_to_check(self) -> Iterable[Example]:
        """An export does not need the run's data, so it does without if that is gone."""
        if not self.config.data.train and not self.config.data.eval:
            return []
        try:
            examples = self._examples(None)
        except (UserError, RunError) as error:
            logger.warning(f"The run's examples cannot be read, so the check uses a made-up text. {error}")
            return []
        return (branch for example in examples for branch in example.branches if not is_image(branch.tokens).any())

    def _settings_to_score(self, file: str | Path | None) -> DataConfig:
        settings = self.config.data
        if file:
            settings = replace(settings, eval=(Source(str(file)),))
        return self.origin.settings.for_scoring(settings) if self.origin.settings else settings
