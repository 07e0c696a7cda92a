"""Start-up, in two phases.

`resolve.py` checks the settings against the model and the machine, loads no weights, and gives a `ResolvedConfig`.
From that, each process builds its own part: `model_runner.py` a shard of a model, `drafters.py` the drafters, and
`build.py` the engine. Those three import torch only inside the functions that need it, so that a process which runs
only the n-gram drafter never loads it.
"""
