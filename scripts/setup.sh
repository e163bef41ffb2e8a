#!/usr/bin/env bash
# Makes .venv in the checkout and installs minitune into it. Running it again is harmless.
#
#   bash scripts/setup.sh [EXTRAS]      EXTRAS: any of parquet, tensorboard, wandb, test, lint, benchmark, joined by commas
#
# PYTHON is the interpreter to use, VENV another folder, and TORCH another version of torch.
# TORCH_BUILD=default takes the default build of torch even where there is no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} venv=${VENV:-.venv} torch=${TORCH:-2.13.0}

"$python" -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "minitune needs Python 3.11 or newer. Set PYTHON to one.")'
[ -x "$venv/bin/python" ] || "$python" -m venv "$venv"
install() { "$venv/bin/python" -m pip install --quiet "$@"; }

echo "Installing torch $torch and minitune into $venv ..." >&2
if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && [ "${TORCH_BUILD:-cpu}" = cpu ]; then
  # The default build for Linux brings gigabytes of CUDA libraries. With no GPU, take the CPU build: from
  # wherever pip is set up to look if it is there, and otherwise from PyTorch's own site.
  install "torch==$torch+cpu" 2>/dev/null || install "torch==$torch" --index-url https://download.pytorch.org/whl/cpu
else
  install "torch==$torch"
fi
install --editable ".[plot${1:+,$1}]"
