#!/bin/sh
# Usage: install.sh cpu|cuda [--dependencies]
# Installs this checkout with the `python` on the PATH, in a Docker image or directly on a machine.
# With --dependencies it installs only what raydec needs, for which pyproject.toml is enough.
# Set TORCH_INDEX to one of PyTorch's package indexes to get its small CPU build, or another version of CUDA.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
case "$*" in
    cpu | "cpu --dependencies") extras=train ;;
    cuda | "cuda --dependencies") extras=gpu,train ;;
    *) echo "usage: $0 cpu|cuda [--dependencies]" >&2; exit 2 ;;
esac
cd "$root"
python -m pip install --constraint deploy/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
if [ $# = 2 ]; then
    python - "$extras" <<'PYTHON'
import subprocess, sys, tomllib

project = tomllib.load(open("pyproject.toml", "rb"))["project"]
extras = [each for extra in sys.argv[1].split(",") for each in project["optional-dependencies"][extra]]
pip = [sys.executable, "-m", "pip", "install", "--constraint", "deploy/constraints.txt"]
sys.exit(subprocess.call([*pip, *project["dependencies"], *extras]))
PYTHON
else
    python -m pip install --constraint deploy/constraints.txt ".[$extras]"
fi
python -m pip check
