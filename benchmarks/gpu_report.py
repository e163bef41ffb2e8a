"""Checks minitune on this machine's GPU, and writes one report to send. It fetches nothing, and ends in nine minutes.

    python benchmarks/gpu_report.py                # from the checkout: minitune need not be installed
    python benchmarks/gpu_report.py --miniature    # the same stages on the CPU, with a tiny model
    python benchmarks/gpu_report.py --only Peers   # one stage, and those that it needs, with all the time

It runs the self-test; QLoRA at Llama 3.1 8B's shapes, with its plan and a profile; experts, Qwen3.5, decoding and small
models; the peers that are installed; and the GPU tests. A stage that fails or hangs does not stop the rest. Exits with
0 only if none failed or was left undone.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.markdown import end_of, table
from harness.settings import SETTINGS
from harness.shapes import GIB, LLAMA_8B, MINIATURE
from harness.trials import FROM_THE_CHECKOUT, PEERS, PLAIN_LOOP, ask, is_installed, time_setting
from report import machine
from report.gpu_tests import run_tests
from report.speed import Training
from report.stages import FAILED, NOT_RUN, PASSED, Outcome, Report, Stage, failure, run_stages
from trainers import ROOT

PEER_FLAGS = dict(zip(["unsloth", "liger", "trl", "peft"], PEERS, strict=True))
AFTER_THE_8B_RUN = ["minitune", "Plan", "Profile", "Peers"]
ALONE = ["Self-test", *AFTER_THE_8B_RUN, *SETTINGS, "GPU tests"]
MOST_TEST_WORKERS = 12
NO_GPU = Outcome(NOT_RUN, "No GPU was found.")


class Checks:
    """The stages, and what they hand on to each other. This process never imports torch, so it holds no GPU."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.miniature = args.miniature
        self.folder = folder
        self.machine: dict[str, Any] = {}  # empty while it is not known
        self.env = {
            **FROM_THE_CHECKOUT,
            "PYTHONUNBUFFERED": "1",  # a process that is killed has then said all it had to
            "PYTHONFAULTHANDLER": "1",  # and one that crashes says where
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "MINITUNE_CACHE": str(folder / "cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),  # the default has the user's name in it
            "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", str(folder / "triton")),  # one, for all stages
            "TRITON_INTERPRET": "0",
        }
        shape = LLAMA_8B
        peers = list(PEERS)
        if self.miniature:
            self.env["CUDA_VISIBLE_DEVICES"] = ""
            shape = MINIATURE
            peers = [PLAIN_LOOP]
        if args.peer:
            peers = [PEER_FLAGS[args.peer]]
        self.training = Training(folder, self.env, peers, replace(shape, layers=args.layers or shape.layers))

    def stages(self) -> list[Stage]:
        """The most important first. The tests come last, since they are of some use in any time that is left."""
        return [
            Stage("Versions", 5, machine.versions),
            Stage("GPU", 25, self.gpu),
            Stage("Self-test", 60, self.selftest),
            Stage("Model", 20, self.model),
            Stage("minitune", 85, self.training.minitune),
            Stage("Plan", 0, self.training.plan),
            Stage("Profile", 0, self.training.profile),
            *(Stage(name, 42, partial(self.setting, name)) for name in SETTINGS),
            Stage("Peers", 70, self.training.peers),
            Stage("GPU tests", 55, self.tests),
        ]

    def gpu(self, deadline: float) -> Outcome:
        request = {"device": "cpu", "dtype": "fp32", "width": 256} if self.miniature else {"device": "auto"}
        finished, self.machine = ask("machine", request, deadline, self.env)
        if finished.problem:
            return failure(finished)
        if self._lacks_a_card():
            fix = "Check the driver and the PyTorch build. --miniature runs on the CPU."
            return Outcome(FAILED, f"PyTorch {self.machine['torch']} sees no CUDA GPU. {fix}")
        return Outcome(PASSED, machine.in_a_line(self.machine))

    def selftest(self, deadline: float) -> Outcome:
        return NO_GPU if self._lacks_a_card() else machine.selftest(self.env, deadline)

    def model(self, deadline: float) -> Outcome:
        if not self.machine:  # the first import, from a cold disk, may just have been slow
            self.gpu(deadline)
        if not self.machine or self._lacks_a_card():
            return NO_GPU
        return self.training.write_model(self.machine, deadline)

    def setting(self, name: str, deadline: float) -> Outcome:
        if not self.machine or self._lacks_a_card():
            return NO_GPU
        finished, found = time_setting(self.machine | {"stage": name}, deadline, self.env)
        works = found.get("works", [])
        rows = [
            [work["name"], f"{work['speed']:,.0f}", f"{work['peak'] / GIB:.2f}", work["published"]] for work in works
        ]
        figures = table(["A step", "Tokens/s", "Peak, GiB", "Published"], rows)
        details = f"{SETTINGS[name].name}. {found.get('layout', '')}\n\n{figures}\n\n{end_of(finished.output)}"
        if finished.problem:
            return replace(failure(finished), details=details)
        return Outcome(PASSED, f"{rows[0][1]} tokens/s, {rows[0][0]}.", details)

    def tests(self, deadline: float) -> Outcome:
        if self._lacks_a_card():
            return NO_GPU
        if not is_installed("pytest"):
            return Outcome(NOT_RUN, "pytest is missing. Run `pip install pytest`.")
        paths = ["tests/test_gpu.py" if self.miniature else "tests"]
        return run_tests(ROOT, paths, self._test_workers(), self.folder / "tests", self.env, deadline)

    def _lacks_a_card(self) -> bool:
        """False while that is not known."""
        return not self.miniature and self.machine.get("device", "cuda") != "cuda"

    def _test_workers(self) -> int:
        """Each has its own CUDA context and models."""
        if self.miniature or not self.machine:
            return 1
        room = min(self.machine["free"] // (4 * GIB), self.machine["ram"] // (4 * GIB))
        return max(1, min(MOST_TEST_WORKERS, machine.cores(), room))


def only(name: str, stages: list[Stage]) -> list[Stage]:
    """That stage, after those that it needs. It gets the seconds of those that are left out."""
    needed = ["Versions", "GPU", *(["Model", "minitune"] if name in AFTER_THE_8B_RUN else [])]
    before = [stage for stage in stages if stage.name in needed and stage.name != name]
    seconds = sum(stage.seconds for stage in stages if stage not in before)
    return [*before, *(replace(stage, seconds=seconds) for stage in stages if stage.name == name)]


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="default: gpu-report.md")
    parser.add_argument("--miniature", action="store_true", help="on the CPU, with a tiny model")
    parser.add_argument("--only", choices=ALONE, help="run this stage alone")
    parser.add_argument("--peer", choices=list(PEER_FLAGS), help="only this one; peft is the plain loop")
    parser.add_argument("--layers", type=int, help="of the random model, for a GPU that has no room for all 32")
    args = parser.parse_args(argv)
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be at least 1")
    try:
        args.output.open("a").close()
    except OSError as error:
        parser.error(f"--output: {args.output} cannot be written ({error.strerror}). Name a file that can.")
    return args


def main() -> int:
    args = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="minitune-report-", ignore_cleanup_errors=True) as folder:
        title = "minitune's GPU report" + (", in miniature on a CPU" if args.miniature else "")
        report = Report(args.output, title, {ROOT: "<checkout>", Path(tempfile.gettempdir()): "<tmp>"})
        stages = Checks(args, Path(folder)).stages()
        code = run_stages(only(args.only, stages) if args.only else stages, report)
    print(f"The report is {args.output}")
    return code


if __name__ == "__main__":
    sys.exit(main())
