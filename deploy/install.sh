#!/bin/sh
# Usage: install.sh cpu|cuda
# Installs this checkout with the `python` on the PATH, in a Docker image or directly on a machine.
# Set TORCH_INDEX to one of PyTorch's package indexes to get its small CPU build, or another version of CUDA.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
case "${1:-}" in
    cpu) extras="[train]" ;;
    cuda) extras="[gpu,train]" ;;
    *) echo "usage: $0 cpu|cuda" >&2; exit 2 ;;
esac
cd "$root"
python -m pip install --constraint deploy/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
python -m pip install --constraint deploy/constraints.txt ".$extras"
python -m pip check
