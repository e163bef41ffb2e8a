#!/usr/bin/env bash
# Makes .venv in the checkout and installs minitune into it. Running it again is harmless, and mends a half-made one.
#
#   bash scripts/setup.sh [EXTRAS]      EXTRAS: any of gguf, tensorboard, wandb, test, lint, benchmark, joined by commas
#
# PYTHON is the interpreter to use, VENV another folder, and TORCH another version of torch.
# TORCH_BUILD is cpu, default (CUDA's, on Linux) or one for AMD GPUs, such as rocm7.2. Without it, the machine decides.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} venv=${VENV:-.venv} torch=${TORCH:-2.13.0}

pip() { "$venv/bin/python" -m pip --quiet "$@"; }
has_pip() { pip --version >/dev/null 2>&1; }

make_venv() {
  rm -f "$venv"/bin/python "$venv"/bin/python3 "$venv"/bin/python3.* # links, perhaps to a Python that is gone
  rm -rf "$venv"/lib/python*/site-packages/pip{,-[0-9]*}             # or venv would take a part of pip for the whole
  "$python" -m venv "$venv"
}

build_for_this_machine() {
  if [ "$(uname)" != Linux ] || nvidia-smi -L >/dev/null 2>&1; then
    echo default
  elif [ -e /dev/kfd ] || rocminfo >/dev/null 2>&1 || rocm-smi >/dev/null 2>&1 || amd-smi list >/dev/null 2>&1; then
    echo rocm7.2
  else
    echo cpu # the default build brings gigabytes of CUDA libraries
  fi
}

install_torch() {
  if [ "$build" = default ]; then
    pip install "$@" "torch==$torch"
  else # from wherever pip is set up to look if it is there, and otherwise from PyTorch's own site
    pip install "$@" "torch==$torch+$build" 2>/dev/null ||
      pip install "$@" "torch==$torch+$build" --index-url "https://download.pytorch.org/whl/$build" ||
      { echo "The $build build of torch $torch could not be installed. Set TORCH_BUILD or TORCH to another." >&2 && exit 1; }
  fi
}

"$python" -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "minitune needs Python 3.11 or newer. Set PYTHON to one.")'
has_pip || make_venv
build=${TORCH_BUILD:-$(build_for_this_machine)}

echo "Installing torch $torch (the $build build) and minitune into $venv ..." >&2
install_torch
pip install --editable ".[plot${1:+,$1}]"
"$venv/bin/python" -c 'import torch' 2>/dev/null || install_torch --ignore-installed # an earlier install was cut short
