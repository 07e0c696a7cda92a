"""`raydec selftest`: checks and times the kernels, the collectives and the engine on this machine.

It runs offline, on random weights. `sections.py` lists what runs, and `findings.py` runs it.
"""
