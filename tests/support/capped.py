"""Code that must end soon, and in little memory, whatever its input."""

import os
import subprocess
import sys

from tests.support import ROOT


def run_capped(code, *arguments, megabytes=1000, seconds=20):
    """Its output. `seconds` are of the CPU's time, so a busy machine does not fail it."""
    caps = (
        "import resource, sys\n"
        f"resource.setrlimit(resource.RLIMIT_DATA, ({megabytes * 2**20},) * 2)\n"
        f"resource.setrlimit(resource.RLIMIT_CPU, ({seconds},) * 2)\n"
    )
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    command = [sys.executable, "-c", caps + code, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | one_thread, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr
