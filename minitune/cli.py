"""The command line. A fault in the input exits with 2 and one message; results go to stdout, the rest to stderr."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from minitune import __version__
from minitune.config_reader import read_config
from minitune.errors import RunError, UserError, first_line


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="minitune", description="Fine-tune language models in pure PyTorch.")
    parser.add_argument("--version", action="version", version=f"minitune {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    train = commands.add_parser("train", help="fine-tune a model")
    train.add_argument("--config", type=Path, help="a YAML file; see configs/")
    train.add_argument("--restart", action="store_true", help="replace the run that is in the output folder")
    train.add_argument("overrides", nargs="*", metavar="key=value", help="a setting, such as train.lr=1e-4")
    train.set_defaults(action=_train)

    selftest = commands.add_parser("selftest", help="check each fast path against its twin on this hardware")
    selftest.set_defaults(action=_selftest)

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
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


# torch takes seconds to import, so `--help` and a mistyped key are answered without it.


def _train(args: argparse.Namespace) -> int:
    config = read_config(args.config, args.overrides)
    import torch

    from minitune.training.run import run

    try:
        run(config, args.restart)
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"{first_line(error).split('. ')[0]}. Set train.recompute=all or model.quantize=nf4, "
            "or lower train.micro_tokens and data.max_length."
        ) from None
    return 0


def _selftest(args: argparse.Namespace) -> int:
    from minitune.hardware import detect
    from minitune.ops.selftest import print_table

    return 0 if print_table(detect()) else 1
