"""The command line. A fault in the input exits with 2 and one message; results go to stdout, the rest to stderr."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from minitune import __version__
from minitune.config.reader import read_config
from minitune.errors import Interrupted, RunError, UserError
from minitune.io.startup import paused_gc


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="minitune", description="Fine-tune language models in pure PyTorch.")
    parser.add_argument("--version", action="version", version=f"minitune {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    settings = argparse.ArgumentParser(add_help=False)
    settings.add_argument("--config", type=Path, help="a YAML file, or a recipe's name such as quickstart")
    settings.add_argument("overrides", nargs="*", metavar="key=value", help="a setting, such as train.lr=1e-4")

    train = commands.add_parser("train", parents=[settings], help="fine-tune a model")
    train.add_argument("--restart", action="store_true", help="replace the run that is in the output folder")
    train.set_defaults(action=_train)

    preview = commands.add_parser("preview", parents=[settings], help="show examples as the model will see them")
    preview.add_argument("--limit", type=_count, metavar="N", help="how many to show (default: 3, or all with --json)")
    preview.add_argument("--json", action="store_true", help="a line of JSON for each example")
    preview.add_argument("--eval", action="store_true", help="show data.eval instead of data.train")
    preview.set_defaults(action=_preview)

    plan = commands.add_parser("plan", parents=[settings], help="trace a step's memory and work, before any download")
    plan.add_argument("--gpu", metavar="NAME", help="plan for a t4, 3090, 4090, a100, h100, ... and not this machine")
    plan.add_argument("--json", action="store_true", help="one line of JSON")
    plan.set_defaults(action=_plan)

    subject = argparse.ArgumentParser(add_help=False)
    subject.add_argument("run", metavar="RUN", help="a run's folder, finished or stopped, an adapter's, or any model")
    subject.add_argument("overrides", nargs="*", metavar="key=value", help="a setting, such as train.device=cpu")

    generate = commands.add_parser("generate", parents=[subject], help="answer a prompt or a file of them, or chat")
    asked = generate.add_mutually_exclusive_group()
    asked.add_argument("--prompt", metavar="TEXT", help="with neither this nor --file, it is a chat")
    asked.add_argument("--file", metavar="FILE", help="prompts, one a line in a .txt, or rows as in the training data")
    generate.add_argument("--compare", action="store_true", help="give the base model's answer too")
    generate.add_argument("--max-tokens", type=int, default=256, metavar="N", help="the longest answer (default: 256)")
    generate.add_argument("--temperature", type=float, default=0.0, metavar="T", help="above 0, it samples")
    generate.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    generate.add_argument("--top-p", type=float, default=1.0, metavar="P", help="or among those that make up P")
    generate.add_argument("--seed", type=int, default=0, help="for sampling")
    generate.set_defaults(action=_generate)

    evaluate = commands.add_parser("eval", parents=[subject], help="score the base and the tuned model")
    evaluate.add_argument("--data", metavar="FILE", help="in place of the run's held-out data")
    evaluate.add_argument("--worst", type=_count, default=5, metavar="N", help="examples to list (default: 5)")
    evaluate.add_argument("--json", action="store_true", help="one line of JSON")
    evaluate.set_defaults(action=_evaluate)

    export = commands.add_parser("export", parents=[subject], help="write a merged Hugging Face checkpoint")
    export.add_argument("--to", required=True, metavar="FOLDER")
    export.add_argument(
        "--base",
        choices=["trained", "original"],
        default="trained",
        help="after QLoRA: the 4-bit base, or its original",
    )
    export.add_argument("--overwrite", action="store_true", help="replace the model that is in FOLDER")
    export.set_defaults(action=_export)

    selftest = commands.add_parser("selftest", help="check each fast path against its twin on this hardware")
    selftest.set_defaults(action=_selftest)

    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args, rest = parser.parse_known_args(argv)  # overrides may come on both sides of a flag
    if unknown := [word for word in rest if word.startswith("-") or "overrides" not in args]:
        parser.error(f"unknown argument {unknown[0]}. A setting is written as key=value, as in train.lr=1e-4.")
    if rest:
        args.overrides += rest
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what this terminal cannot show
    try:
        return int(args.action(args))
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except BrokenPipeError:  # as in `minitune preview | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        print(f"error: {error}. If the disk is full, free some space and run the same command again.", file=sys.stderr)
        return 1
    except Interrupted as stop:
        return 128 + int(stop.args[0])
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text}")
    return int(text)


# torch takes seconds to import, so `--help` and a mistyped key are answered without it.


def _train(args: argparse.Namespace) -> int:
    config = read_config(args.config, args.overrides)
    with paused_gc():
        from minitune.runs.run import run

    run(config, args.restart)
    return 0


def _preview(args: argparse.Namespace) -> int:
    config = read_config(args.config, args.overrides)
    if args.eval and config.data.eval is None:
        raise UserError("--eval needs held-out data. Set data.eval.")
    from minitune.data.dataset import load_dataset
    from minitune.data.preview import preview
    from minitune.weights.source import ModelSource

    source = ModelSource(config)
    data = load_dataset(config.data, source.tokenizer, source.spec.vocab + source.spec.extra_tokens, config.train.seed)
    preview(data.eval if args.eval else data.train, source.tokenizer, args.limit, args.json)
    sys.stdout.flush()
    return 0


def _plan(args: argparse.Namespace) -> int:
    config = read_config(args.config, args.overrides, needs_data=False)
    from minitune.planner.report import show_plan

    show_plan(config, args.gpu, args.json)
    return 0


def _generate(args: argparse.Namespace) -> int:
    from minitune.results import commands
    from minitune.results.model import Model, checked
    from minitune.sampling.sampler import Sampling

    sampling = checked(Sampling(args.max_tokens, args.temperature, args.top_k, args.top_p, args.seed))
    model = Model(args.run, args.overrides)
    if args.file is not None:
        commands.answer_file(model, args.file, sampling, args.compare)
    elif args.prompt is not None:
        commands.answer(model, model.prompts.encode(args.prompt), sampling, args.compare)
    else:
        commands.chat(model, sampling, args.compare)
    return 0


def _evaluate(args: argparse.Namespace) -> int:
    from minitune.results.commands import show_scores
    from minitune.results.model import Model

    show_scores(Model(args.run, args.overrides), args.data, args.worst, args.json)
    return 0


def _export(args: argparse.Namespace) -> int:
    from minitune.results.model import Model

    print(f"Saved {Model(args.run, args.overrides).export(args.to, base=args.base, overwrite=args.overwrite)}")
    return 0


def _selftest(args: argparse.Namespace) -> int:
    from minitune.checks.selftest import print_table
    from minitune.hardware import detect

    return 0 if print_table(detect()) else 1
