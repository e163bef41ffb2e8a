"""pytest on a share of the tests, so that several processes can run them with no plugin installed.

    python benchmarks/report/pytest_share.py INDEX COUNT RESULTS.jsonl PYTEST_ARGUMENTS...

Each result is on the disk as soon as it is known, so a process that is killed still tells what it did.
"""

import json
import sys
from pathlib import Path

import pytest


class Share:
    """Keeps every `count`th test. The cases of a slow test lie side by side, so each process gets some of them."""

    def __init__(self, index: int, count: int, results: Path) -> None:
        self.index = index
        self.count = count
        self.results = results

    @pytest.hookimpl(trylast=True)  # after -m and -k have chosen
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = items[self.index :: self.count]
        for item in items:
            self._note(item.nodeid, "not finished")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._note(report.nodeid, "failed", report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._note(report.nodeid, report.outcome, report.longreprtext if report.failed else "")

    def pytest_runtest_logfinish(self) -> None:
        import torch

        torch.cuda.empty_cache()  # the other processes need the GPU's memory

    def _note(self, test: str, outcome: str, error: str = "") -> None:
        with self.results.open("a", encoding="utf-8") as file:
            print(json.dumps({"test": test, "outcome": outcome, "error": error}), file=file)


if __name__ == "__main__":
    index, count, results, *arguments = sys.argv[1:]
    code = pytest.main(arguments, plugins=[Share(int(index), int(count), Path(results))])
    sys.exit(0 if code == pytest.ExitCode.NO_TESTS_COLLECTED else code)  # a share may be empty
