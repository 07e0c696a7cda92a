"""The networks of learned drafters, which read the target's hidden states. `raydec.drafters` runs them.

`dflash.py`, `eagle3.py` and `mtp.py` each describe one architecture: its config, its weight maps and how its network is
put together. Those three are imported wherever drafter kinds are looked up, so they import torch only when called.
"""
