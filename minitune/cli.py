"""The command line. A fault in the input exits with 2 and one message; results go to stdout, the rest to stderr."""

import argparse
import io
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from minitune import __version__
from minitune.config.reader import read_config
from minitune.config.schema import KEYS, SECTIONS, known_as
from minitune.errors import Interrupted, RunError, UserError, logger, printable
from minitune.io.process import flush_or_drop, ignore_broken_pipe, paused_gc

CLOSED_PIPE = 141  # as a shell reports a process that SIGPIPE ended
TRAIN_EXAMPLES = """\
examples:
  minitune train --config quickstart
  minitune train model.name=HuggingFaceTB/SmolLM2-135M-Instruct \\
      data.train=chats.jsonl data.eval=0.05 model.quantize=nf4 output=runs/chats
  minitune train --config my.yaml train.lr=1e-4 train.epochs=2

Run the same command again to resume. A run's config.yaml has every key with
its value, and a key that is given a wrong value says what it takes.
docs/config.md, in minitune's source, explains each.

keys:
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit code."""
    args = _parse_arguments(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what this terminal cannot show
    with ignore_broken_pipe("stderr"):  # it has only warnings, and no work should end for want of a reader of those
        code = _run_command(args)
    if sys.stdout is not None:
        flush_or_drop(sys.stdout)
    return code


def _run_command(args: argparse.Namespace) -> int:
    try:
        code = int(args.action(args))
        print(end="", flush=True)  # so that output which cannot be written shows in the exit code
        return code
    except UserError as error:
        logger.error(f"error: {error}")
        return 2
    except RunError as error:
        logger.error(f"error: {error}")
        return 1
    except BrokenPipeError:  # `preview | head` has shown all that was wanted. Any other command has left work undone.
        return 0 if args.command == "preview" else CLOSED_PIPE
    except OSError as error:
        logger.error(f"error: {error}. If the disk is full, free some space and run the same command again.")
        return 1
    except Interrupted as stop:
        signal_number = int(stop.args[0])
        return 128 + signal_number  # as a shell reports a process that a signal ended
    except KeyboardInterrupt:
        logger.info("Interrupted.")
        return 130


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Overrides may come on both sides of a flag. argparse takes only the first of those groups."""
    parser = make_parser()
    args, left_over = parser.parse_known_args(argv)
    unknown = [word for word in left_over if word.startswith("-") or "overrides" not in args]
    if unknown:
        lines = [f"unknown argument {word}. {_setting_for(word)}".strip() for word in unknown]
        parser.error("\n".join([*lines, "A setting is written as key=value, as in train.lr=1e-4."]))
    if left_over:
        args.overrides += left_over
    return args


def _setting_for(flag: str) -> str:
    """What to write for a flag that is a key of ours or of another trainer, such as --learning_rate."""
    key = flag.lstrip("-").partition("=")[0].replace("-", "_")
    return known_as(key) or ""


class _Parser(argparse.ArgumentParser):
    """argparse's errors quote the arguments, and a file's name may hold anything."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="minitune", description="Fine-tune language models in pure PyTorch.")
    parser.add_argument("--version", action="version", version=f"minitune {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    _train_arguments(commands.add_parser("train", help="fine-tune a model"))
    _preview_arguments(commands.add_parser("preview", help="show examples as the model will see them"))
    _plan_arguments(commands.add_parser("plan", help="trace a step's memory and work, before any download"))
    _generate_arguments(commands.add_parser("generate", help="answer a prompt or a file of them, or chat"))
    _eval_arguments(commands.add_parser("eval", help="score the base and the tuned model"))
    _compare_arguments(commands.add_parser("compare", help="set runs' settings, scores and curves side by side"))
    _export_arguments(commands.add_parser("export", help="write a merged model: a Hugging Face folder, or a GGUF"))
    selftest = commands.add_parser(
        "selftest", help="check each fast path against its PyTorch fallback on this hardware"
    )
    selftest.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], help="only in this type")
    selftest.set_defaults(action=_selftest)
    return parser


def _config_arguments(parser: argparse.ArgumentParser) -> None:
    """For the commands that start from a config."""
    parser.add_argument("--config", type=Path, help="a YAML file, or a recipe's name such as quickstart")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="a setting, such as train.lr=1e-4")


def _run_arguments(parser: argparse.ArgumentParser) -> None:
    """For the commands that start from a run or a model."""
    parser.add_argument("run", metavar="RUN", help="a run's folder, one of its checkpoints, an adapter, or any model")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="a setting, such as train.device=cpu")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text}")
    return int(text)


# Each command: its arguments, and then what it does. A command imports what it needs only once it runs, because
# torch takes seconds to import, and `--help` and a mistyped key can be answered without it.


def _train_arguments(parser: argparse.ArgumentParser) -> None:
    _config_arguments(parser)
    parser.add_argument("--restart", action="store_true", help="replace the run that is in the output folder")
    parser.set_defaults(action=_train)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = TRAIN_EXAMPLES + _list_of_keys()


def _list_of_keys() -> str:
    """A paragraph for each section."""
    groups = [[key for key in KEYS if key.startswith(f"{section}.")] for section in SECTIONS]
    groups.append([key for key in KEYS if "." not in key])
    paragraphs = [textwrap.fill(", ".join(keys), width=76) for keys in groups]
    return textwrap.indent("\n\n".join(paragraphs), "  ")


def _train(args: argparse.Namespace) -> int:
    config = read_config(args.config, args.overrides)
    with paused_gc():
        from minitune.run.loop import run

    run(config, args.restart)
    return 0


def _preview_arguments(parser: argparse.ArgumentParser) -> None:
    _config_arguments(parser)
    parser.add_argument("--limit", type=_count, metavar="N", help="how many to show (default: 3, or all with --json)")
    parser.add_argument("--json", action="store_true", help="a line of JSON for each example")
    parser.add_argument("--eval", action="store_true", help="show data.eval instead of data.train")
    parser.set_defaults(action=_preview)


def _preview(args: argparse.Namespace) -> int:
    config = read_config(args.config, args.overrides)
    if args.eval and config.data.eval is None:
        raise UserError("--eval needs held-out data. Set data.eval.")
    from minitune.agents.agent import find_agent
    from minitune.data.dataset import load_for
    from minitune.data.preview import preview
    from minitune.scorers.user_code import UserCode
    from minitune.store.earlier import open_source, with_base

    source = open_source(with_base(config))
    encoder = source.encoder()
    find_agent(config.sampled, UserCode(), encoder, stops=[])  # whose prompts list its tools
    data = load_for(config, encoder)
    preview(data.eval if args.eval else data.train, source.tokenizer, args.limit, args.json, data.form)
    return 0


def _plan_arguments(parser: argparse.ArgumentParser) -> None:
    _config_arguments(parser)
    parser.add_argument("--gpu", metavar="NAME", help="plan for a t4, 3090, 4090, a100, h100, ... and not this machine")
    parser.add_argument("--json", action="store_true", help="one line of JSON")
    parser.set_defaults(action=_plan)


def _plan(args: argparse.Namespace) -> int:
    config = read_config(args.config, args.overrides, needs_data=False)
    from minitune.planner.report import show_plan

    show_plan(config, args.gpu, args.json)
    return 0


def _generate_arguments(parser: argparse.ArgumentParser) -> None:
    _run_arguments(parser)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--prompt", metavar="TEXT", help="with neither this nor --file, it is a chat")
    either.add_argument("--file", metavar="FILE", help="prompts, one a line in a .txt, or rows as in the training data")
    to_help = "write --file's rows with their answers, as .csv, .tsv, .jsonl or .parquet"
    parser.add_argument("--to", type=Path, metavar="FILE", help=to_help)
    parser.add_argument("--overwrite", action="store_true", help="replace the file that --to names")
    column_help = "a column of data.prompt or data.system; may be repeated"
    parser.add_argument("--column", action="append", default=[], metavar="NAME=TEXT", help=column_help)
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="to ask about; may be repeated")
    parser.add_argument("--tools", type=Path, metavar="FILE", help="JSON: the tools that the model may call")
    parser.add_argument("--show-prompt", action="store_true", help="show all that the model is given")
    parser.add_argument("--compare", action="store_true", help="give the base model's answer too")
    parser.add_argument("--max-tokens", type=int, default=256, metavar="N", help="the longest answer (default: 256)")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="above 0, it samples")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="or among those that make up P")
    parser.add_argument("--seed", type=int, default=0, help="for sampling")
    parser.set_defaults(action=_generate)


def _generate(args: argparse.Namespace) -> int:
    for word in args.overrides:
        if "=" not in word:
            raise UserError(f"{word}: expected key=value, as in train.device=cpu. A prompt follows --prompt.")
    if args.to and args.file is None:
        raise UserError("--to writes the answers to a file of prompts. Name that with --file.")
    from minitune.inference.generate import Options, generate, read_tools_file
    from minitune.inference.model import Model
    from minitune.sampling.draw import Sampling

    sampling = Sampling(args.max_tokens, args.temperature, args.top_k, args.top_p, args.seed)
    model = Model(args.run, args.overrides)
    tools = read_tools_file(args.tools) if args.tools else None
    to = args.to and args.to.expanduser()
    options = Options(sampling, args.compare, args.show_prompt, tools, to, args.overwrite, args.image)
    generate(model, args.prompt, args.file, args.column, options)
    return 0


def _eval_arguments(parser: argparse.ArgumentParser) -> None:
    _run_arguments(parser)
    parser.add_argument("--data", metavar="FILE", help="in place of the run's held-out data")
    parser.add_argument(
        "--worst", type=_count, default=5, metavar="N", help="examples and wrong answers to list (default: 5)"
    )
    plot_help = "with eval.labels, where to draw the confusion matrix (default: confusion.png)"
    parser.add_argument("--plot", type=Path, default=Path("confusion.png"), metavar="FILE", help=plot_help)
    parser.add_argument("--json", action="store_true", help="one line of JSON")
    parser.set_defaults(action=_evaluate)


def _evaluate(args: argparse.Namespace) -> int:
    from minitune.inference.evaluate import show_scores
    from minitune.inference.model import Model

    model = Model(args.run, args.overrides)
    show_scores(model, args.data, args.worst, args.json, args.plot.expanduser())
    return 0


def _compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, finished or stopped")
    plot_help = "where to draw the curves (default: compare.png)"
    parser.add_argument("--plot", type=Path, default=Path("compare.png"), metavar="FILE", help=plot_help)
    parser.add_argument("--json", action="store_true", help="one line of JSON")
    parser.set_defaults(action=_compare)


def _compare(args: argparse.Namespace) -> int:
    from minitune.run.compare import compare

    compare(args.runs, args.plot.expanduser(), args.json)
    return 0


def _export_arguments(parser: argparse.ArgumentParser) -> None:
    _run_arguments(parser)
    parser.add_argument("--to", required=True, metavar="PATH", help="a folder, or FILE.gguf for llama.cpp and Ollama")
    parser.add_argument(
        "--base",
        choices=["trained", "original"],
        default="trained",
        help="after QLoRA: the 4-bit base, or its original",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the model that is at PATH")
    parser.add_argument("--type", help="a GGUF's numbers: q8_0 (default), f32, f16, bf16, q4_k_m, q5_k_m, q6_k, ...")
    parser.add_argument("--adapter", action="store_true", help="write the adapter alone, as a GGUF LoRA")
    parser.add_argument("--no-check", action="store_true", help="do not run llama.cpp on the GGUF")
    parser.set_defaults(action=_export)


def _export(args: argparse.Namespace) -> int:
    from minitune.inference.model import Model

    with ignore_broken_pipe("stdout"):  # its result is on the disk
        model = Model(args.run, args.overrides)
        for_gguf = {"type": args.type, "adapter": args.adapter, "check": not args.no_check}
        saved = model.export(args.to, base=args.base, overwrite=args.overwrite, **for_gguf)
        print(printable(f"Saved {saved}"))
    return 0


def _selftest(args: argparse.Namespace) -> int:
    from minitune.checks.selftest import print_table
    from minitune.hardware import detect

    all_passed = print_table(detect(), args.dtype)
    return 0 if all_passed else 1
