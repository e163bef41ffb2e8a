#!/usr/bin/env bash
# Runs the tests on the oldest supported stack, torch 2.11 with triton 3.6, in an environment of its own.
# It takes torch's default build (several GB on Linux), which brings that triton. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export VENV=${VENV:-.venv-oldest}
TORCH=2.11.0 TORCH_BUILD=default bash scripts/setup.sh test
"$VENV/bin/python" -m pip install --quiet 'triton==3.6.*' 'numpy<2.4' # that triton's interpreter needs it
"$VENV/bin/python" -m pytest "$@"
