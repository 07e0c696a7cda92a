#!/bin/sh
# Installs this checkout for the `python` on the PATH, in an image or on a plain machine: install.sh cpu|cuda
# TORCH_INDEX may name one of PyTorch's own indexes: for the small CPU build, or for another version of CUDA.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
case "${1:-}" in
    cpu) extras= ;;
    cuda) extras="[gpu]" ;;
    *) echo "usage: $0 cpu|cuda" >&2; exit 2 ;;
esac
cd "$root"
python -m pip install --constraint deploy/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
python -m pip install --constraint deploy/constraints.txt ".$extras"
python -m pip check
