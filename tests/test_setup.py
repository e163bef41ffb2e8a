"""scripts/setup.sh, with a real venv whose pip only writes down what it is asked to install."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script chooses a build only on Linux")

# It stands for `python3`: it makes a real venv, but one without pip, and then puts that pip and a torch into it.
PYTHON = """#!/bin/bash
[ "$2" = venv ] || exec {python} "$@"
{python} -m venv --without-pip "$3" && site=$(echo "$3"/lib/python*/site-packages) && mkdir "$site/pip"
echo 'import sys; print(*sys.argv[1:], file=open("{log}", "a"))' > "$site/pip/__main__.py"
touch "$site/pip/__init__.py" "$site/torch.py"
"""
TOOLS = ("nvidia-smi", "rocminfo", "rocm-smi", "amd-smi")


def set_up(folder, working=None, **variables):
    """Returns pip's installs. `working` is the one GPU tool that finds a GPU."""
    tools, log = folder / "bin", folder / "log"
    tools.mkdir(exist_ok=True)
    log.write_text("")
    scripts = {tool: f"#!/bin/sh\nexit {int(tool != working)}\n" for tool in TOOLS}
    for name, text in (scripts | {"python3": PYTHON.format(python=sys.executable, log=log)}).items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    env = {"PATH": f"{tools}:{os.environ['PATH']}", "VENV": str(folder / "venv")} | variables
    subprocess.run(["bash", ROOT / "scripts" / "setup.sh"], env=env, check=True, capture_output=True)
    return [line.removeprefix("--quiet install ") for line in log.read_text().splitlines() if " install " in line]


@pytest.mark.parametrize(
    ("tool", "build"), [(None, "+cpu"), ("nvidia-smi", ""), ("rocm-smi", "+rocm7.2"), ("amd-smi", "+rocm7.2")]
)
def test_the_build_suits_the_gpu(tmp_path, tool, build):
    if tool is None and Path("/dev/kfd").exists():
        pytest.skip("this machine has an AMD card")
    assert set_up(tmp_path, tool, TORCH="2.12.0") == [f"torch==2.12.0{build}", "--editable .[plot]"]


@pytest.mark.parametrize("damage", ["no pip", "half of pip", "its Python is gone", "half of torch"])
def test_a_half_made_venv_is_mended_and_keeps_its_packages(tmp_path, damage):
    set_up(tmp_path)
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    (site / "mine.py").write_text("")
    if damage == "no pip":
        (site / "pip").rename(site / "other")
    elif damage == "half of pip":
        (site / "pip" / "__main__.py").unlink()
    elif damage == "half of torch":
        (site / "torch.py").write_text("import torch._C")
    else:
        for link in tmp_path.glob("venv/bin/python*"):
            link.unlink()
            link.symlink_to(tmp_path / "gone")
    installs = set_up(tmp_path, TORCH_BUILD="cpu")
    assert "--editable .[plot]" in installs and (site / "mine.py").exists()
    assert installs[-1].startswith("--ignore-installed torch==") == (damage == "half of torch")
