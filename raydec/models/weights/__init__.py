"""Finds, checks and loads a checkpoint's weights.

`source.py` finds the files. `weight_map.py` names the slice of each tensor that a rank needs. `checkpoint.py` checks
those against the files' headers and reads them, `parameters.py` packs them for the kernels, and `loader.py` assembles
the layers. A rank reads only its own slices, and holds about one unpacked matrix at a time.
"""
