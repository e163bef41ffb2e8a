#!/usr/bin/env bash
# Runs the tests on the oldest supported stack, in an environment of its own. Arguments go to pytest.
# It takes torch's default build (several GB on Linux), which brings its own triton.
set -euo pipefail
cd "$(dirname "$0")/.."
export VENV=${VENV:-.venv-oldest} TORCH=2.11.0 TORCH_BUILD=default
install() { "$VENV/bin/python" -m pip install --quiet "$@"; }

# First, every dependency at its lower bound. The references need newer ones, so the tests that use them skip.
bash scripts/setup.sh
"$VENV/bin/python" - > "$VENV/lower-bounds.txt" <<'PYTHON'
import tomllib

project = tomllib.load(open("pyproject.toml", "rb"))["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["plot"]:
    print(requirement.replace(">=", "=="))
PYTHON
"$VENV/bin/python" -m pip uninstall --quiet --yes transformers peft datasets pandas bitsandbytes wandb 2>/dev/null
install --requirement "$VENV/lower-bounds.txt" pytest pytest-xdist hypothesis 'setuptools>=77'
"$VENV/bin/python" -m pytest "$@"

# Then that torch and triton against the references.
install --editable '.[test]' 'triton==3.6.*' 'numpy<2.4' # that triton's interpreter needs it
"$VENV/bin/python" -m pytest "$@"
