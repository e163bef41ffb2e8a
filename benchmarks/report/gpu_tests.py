"""The stage that runs the GPU tests. Most of their time is compiling, on the host, so several processes share them."""

import json
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import processes
from harness.markdown import end_of
from harness.processes import Finished

from report.stages import FAILED, PASSED, SKIPPED, TIMED_OUT, Outcome

SHARE = Path(__file__).with_name("pytest_share.py")
HUGE = "2_to_the_31"  # in the names of tests whose tensors fill most of a 24 GB GPU. They run alone, and first.
MOST_ERRORS = 12  # that are shown in full


def run_tests(
    root: Path, paths: Sequence[str], workers: int, folder: Path, env: Mapping[str, str], deadline: float
) -> Outcome:
    """The tests marked `gpu`, under `paths` of the checkout at `root`. `folder` is a new one, for their files."""
    folder.mkdir()
    env = {
        **env,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # whatever plugins this machine has stay out of it
        "PYTEST_ADDOPTS": "",
        "OMP_NUM_THREADS": "1",  # the processes share the cores
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    options = [*paths, "-m", "gpu", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]

    def share(name: str, index: int, count: int, keyword: str) -> processes.Command:
        own = ["-k", keyword, f"--basetemp={folder / name}"]
        return [sys.executable, SHARE, str(index), str(count), folder / f"{name}.jsonl", *options, *own]

    a_quarter = time.monotonic() + (deadline - time.monotonic()) / 4
    finished = [processes.run(share("huge", 0, 1, HUGE), a_quarter, env, root)]
    shares = [share(f"share-{index}", index, workers, f"not {HUGE}") for index in range(workers)]
    finished += processes.run_together(shares, deadline, env, root)
    return _outcome(_read_results(folder), finished)


def _read_results(folder: Path) -> dict[str, dict[str, str]]:
    """Each test's last one."""
    results = {}
    for path in sorted(folder.glob("*.jsonl")):
        whole_lines = path.read_text(encoding="utf-8").split("\n")[:-1]  # a kill may have cut the last one short
        for line in whole_lines:
            result = json.loads(line)
            results[result["test"]] = result
    return results


def _outcome(results: dict[str, dict[str, str]], finished: list[Finished]) -> Outcome:
    counts = Counter(result["outcome"] for result in results.values())
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "No test was started"
    failed = [result for result in results.values() if result["outcome"] == "failed"]
    unfinished = [test for test, result in results.items() if result["outcome"] == "not finished"]
    # pytest exits with 1 when a test fails, which the results explain. Of other ends, only the output tells.
    cut_short = [one for one in finished if one.problem and not (failed and one.problem == "exited with 1")]

    details = [f"`{result['test']}`\n\n{end_of(result['error'], 30)}" for result in failed[:MOST_ERRORS]]
    if failed[MOST_ERRORS:]:
        details.append(f"These failed too:\n\n{_by_function([result['test'] for result in failed[MOST_ERRORS:]])}")
    if unfinished:
        details.append(f"These were not finished. `pytest -m gpu` has no time limit.\n\n{_by_function(unfinished)}")
    for problem, output in {one.problem: one.output for one in cut_short}.items():
        details.append(f"A process {problem}:\n\n{end_of(output)}")

    if failed or any(not one.timed_out for one in cut_short):
        status = FAILED
    elif cut_short or unfinished:
        status = TIMED_OUT
    else:
        status = PASSED if counts["passed"] else SKIPPED
    return Outcome(status, f"{summary}.", "\n\n".join(details))


def _by_function(tests: list[str]) -> str:
    cases = Counter(test.partition("[")[0] for test in tests)
    return "\n".join(f"- `{function}`: {count}" for function, count in cases.items())
