import pytest

from minitune.cli import main


@pytest.fixture
def command(capsys):
    """Runs a command, checks its exit code, and returns what it printed."""

    def run(*arguments, code=0):
        capsys.readouterr()
        found, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert found == code and "Traceback" not in printed.err, printed.err
        return printed

    return run
