import sys
from importlib.util import find_spec
from pathlib import Path

from raydec.cli.main import main

if not find_spec("raydec_kernels"):  # a checkout that was never installed
    sys.path.append(str(Path(__file__).parents[1] / "kernels"))
main()
