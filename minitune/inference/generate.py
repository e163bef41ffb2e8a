"""What `minitune generate` prints."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from minitune.data.files.record import folded
from minitune.data.messages import Chat
from minitune.data.prompts import Images, Tools
from minitune.data.questions import Question
from minitune.data.typed_columns import Columns
from minitune.errors import UserError, counted, first_line, logger, printable
from minitune.inference.agent_chat import show_episode, told_of
from minitune.inference.answers_table import AnswersTable
from minitune.inference.model import Model
from minitune.inference.stages import Stage
from minitune.io.files import read_text
from minitune.sampling.draw import Sampling
from minitune.sampling.sampler import whole_answers
from minitune.scorers.reply import Reply, read_reply
from minitune.scorers.transcript import Transcript


@dataclass(frozen=True)
class Options:
    """How `generate` answers each prompt, and what it shows."""

    sampling: Sampling
    compare: bool = False
    show_prompt: bool = False
    tools: Tools | None = None
    to: Path | None = None  # where a file's answers go, in place of stdout
    overwrite: bool = False
    images: Images = ()

    @property
    def stages(self) -> list[Stage]:
        return ["base", "tuned"] if self.compare else ["tuned"]


def generate(model: Model, prompt: str | None, file: str | None, column_flags: Sequence[str], options: Options) -> None:
    """Answers the file, or the prompt, or the columns if they are a whole prompt. With none of those, it is a chat."""
    if model.agent and options.tools:
        raise UserError("--tools lists tools that are not run, and this model has grpo.tools. Leave one out.")
    if file is not None and options.images:
        raise UserError("--image goes with --prompt or a chat. Give the rows of --file a column of images.")
    columns: Columns = {}
    for flag in column_flags:
        columns = _with_column(model, columns, flag)
    if file is not None:
        answer_file(model, file, columns, options)
    elif prompt is not None:
        question = model.prompts.question(prompt, columns, strict=True, tools=options.tools, images=options.images)
        respond(model, question, columns, options)
    elif model.prompts.typed.fill_the_prompt(columns):
        respond(model, model.prompts.question(columns, tools=options.tools, images=options.images), columns, options)
    else:
        chat(model, columns, options)


def read_tools_file(path: Path) -> Tools:
    """A list of them, one alone, or a request that has `tools`."""
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path}:{getattr(error, 'lineno', 1)}: not valid JSON ({first_line(error)}). Mend it."
        ) from None
    tools = value.get("tools", [value]) if isinstance(value, dict) else value
    if not tools or not isinstance(tools, list):
        raise UserError(f'{path}: expected a list of tools, such as [{{"name": "...", "parameters": {{...}}}}].')
    return tools


def _with_column(model: Model, columns: Columns, flag: str) -> Columns:
    """`flag` is NAME=TEXT. As with settings, the last one for a name wins."""
    name, equals, text = flag.partition("=")
    if not equals:
        raise UserError(f'{flag}: a column is given as NAME=TEXT, as in "channel=email".')
    model.prompts.typed.check({name: text})
    if model.prompts.typed.has_place_for(name):
        return {**columns, folded(name): text}
    try:  # it is an environment's, which may want a number or a list
        return {**columns, name: json.loads(text)}
    except ValueError:
        return {**columns, name: text}


def respond(
    model: Model, question: Question, columns: Columns, options: Options, environment: Any = None
) -> Reply | Transcript:
    """Shows the answer, after the base's if they are compared, and returns it. A chat keeps its `environment`."""
    if options.show_prompt:
        logger.info(f"--- the prompt, {counted(len(question.tokens), 'token')} ---")
        logger.info(printable(model.tokenizer.decode(question.tokens)) + "--- end ---")
    if not model.agent:
        return _stream_answer(model, question, options)
    question = replace(question, columns={**columns, **question.columns})  # for the environment's `reset`
    for stage in options.stages:
        (episode,) = model.play([question], options.sampling, stage, environment if stage == "tuned" else None)
        show_episode(episode, f"{stage + ':':<7}" if options.compare else "")
    return episode


def _stream_answer(model: Model, question: Question, options: Options) -> Reply:
    prompt = question.tokens
    for stage in options.stages:
        stream = model.stream_from(question, options.sampling, stage)
        try:
            piece = next(stream)  # loading prints its warnings before the label
            if options.compare:
                print(f"{stage + ':':<7}", end="")
            while True:
                print(printable(piece), end="", flush=True)
                piece = next(stream)
        except StopIteration as end:
            print(flush=True)
            ids = end.value
            if ids[-1] not in model.stops:
                logger.warning(f"(cut off after {counted(options.sampling.max_tokens, 'token')}: see --max-tokens)")
    return read_reply(prompt, ids, model.stops, model.encoder, tools=None)


def chat(model: Model, columns: Columns, options: Options) -> None:
    prompts = model.prompts
    if prompts.is_chat:
        logger.info("Type a message, /new to start again, or Ctrl-D to leave.")
    else:
        logger.info("Type a text to go on from. Each line stands alone, as there is no chat template. Ctrl-D leaves.")
    unfilled = prompts.typed.not_given("prompt", columns)
    if len(unfilled) > 1:
        logger.info(f"A line fills the first of {', '.join(unfilled)} that is not set. Set one with /column NAME=TEXT.")

    messages: list[dict[str, Any]] = []
    environment = None
    for line in _typed_lines():
        if line == "/new":
            messages = []
            environment = None
        elif line.startswith("/column "):
            columns = _set_in_chat(model, columns, line.removeprefix("/column "))
        elif prompts.is_chat:
            text, row = prompts.wrap(line, columns)
            images = () if messages else options.images
            asked = prompts.of_messages([*messages, {"role": "user", "content": text}], row, options.tools, images)
            reply = respond(model, asked, row, options, environment)
            if isinstance(reply, Transcript):
                messages = [turn for turn in reply.history if turn["role"] != "system"]
                environment = reply.environment
            elif reply.answer and not model.labels:  # a classifier takes each line alone
                assert isinstance(asked.conversation, Chat)
                messages += [asked.conversation.messages[-1], {"role": "assistant", "content": reply.content}]
        else:
            respond(
                model, prompts.question(line, columns, tools=options.tools, images=options.images), columns, options
            )


def _set_in_chat(model: Model, columns: Columns, flag: str) -> Columns:
    """A mistake is reported, and does not end the chat."""
    try:
        changed = _with_column(model, columns, flag)
    except UserError as error:
        logger.warning(printable(str(error)))
        return columns
    if model.prompts.typed.fill_the_prompt(changed):
        logger.warning(
            "That is the last column of data.prompt, which the lines that you type fill. Type its text alone."
        )
        return columns
    return changed


def answer_file(model: Model, path: str, columns: Columns, options: Options) -> None:
    """A line of JSON for each prompt, or else a table. The whole file is checked before any weight is read."""
    rows = list(model.prompts.of_file(path, columns, options.tools))
    if not rows:
        raise UserError(f"{path}:1: the file has no prompts. Add some.")
    questions = [row.question for row in rows]
    table = options.to and AnswersTable(path, [row.cells for row in rows], options.to, options.overwrite)
    with_cells = [replace(row.question, columns={**columns, **row.cells}) for row in rows]  # for an environment
    answers = _answers(model, with_cells, options)
    if table:
        finished = list(answers)
        table.write(finished)
        n_cut = sum(answer.get("stopped") is False for answer in finished)
        if n_cut:
            logger.warning(f"--max-tokens cut off {counted(n_cut, 'answer')}.")
        print(printable(f"Saved {options.to}"))
        return

    for question, told in zip(questions, answers, strict=True):
        line = {"source": question.source, "prompt": question.prompt_text} | told
        if question.expected is not None:
            line["expected"] = question.expected
        for name, cell in question.columns.items():
            line[f"column_{name}" if name in line else name] = cell
        with tqdm.external_write_mode():  # so that a terminal's progress bar is not written over
            print(json.dumps(line, default=str), flush=True)


def _answers(model: Model, questions: list[Question], options: Options) -> Iterator[dict[str, Any]]:
    """What is told of each question's answer. An empty prompt is not asked."""
    asked = [question for question in questions if question.tokens]
    of_base = iter(list(_answers_of("base", model, asked, options)) if options.compare else [])
    model.stages.drop_copies()
    of_tuned = _answers_of("tuned", model, asked, options)
    for question in questions:
        if not question.tokens:
            yield {"answer": None}
            continue
        shown = {"full_prompt": model.tokenizer.decode(question.tokens)} if options.show_prompt else {}
        yield shown | {f"base_{name}": value for name, value in next(of_base, {}).items()} | next(of_tuned)


def _answers_of(stage: Stage, model: Model, questions: list[Question], options: Options) -> Iterator[dict[str, Any]]:
    if model.labels:
        for choice in model.choose_labels(questions, stage):
            yield {"answer": choice.label, "confidence": choice.confidence}
        return
    if model.agent:
        yield from map(told_of, model.play(questions, options.sampling, stage))
        return

    stream = model.write([question.tokens for question in questions], options.sampling, stage)
    for question, ids in zip(questions, whole_answers(stream, len(questions)), strict=True):
        told: dict[str, Any] = {"answer": model.text_of(question.tokens, ids)}
        reply = read_reply(question.tokens, ids, model.stops, model.encoder, question.tools)
        if reply.reasoning:
            told["reasoning"] = reply.reasoning
        if reply.calls:
            told["tool_calls"] = reply.tool_calls
        yield told | {"stopped": ids[-1] in model.stops}


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")
