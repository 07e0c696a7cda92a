"""Runs the command line as `python -m raydec`. This also works in a checkout that was never installed."""

import sys
from importlib.util import find_spec
from pathlib import Path

from raydec.cli.main import main

if not find_spec("raydec_kernels"):  # not installed, so take the package from the checkout
    sys.path.append(str(Path(__file__).parents[1] / "kernels"))
main()
