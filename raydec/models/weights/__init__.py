"""Finds, checks and loads a checkpoint's weights.

`source.py` finds the files. `weight_map.py` names the slice of each tensor that a rank needs. `checkpoint.py` checks
those against the files' headers and reads them, `slice_reader.py` does so ahead in threads, `parameters.py` packs them
for the kernels, and `loader.py` assembles the layers. `packed_shard.py` keeps a rank's packed weights in a file, from
which a later start reads them instead.
"""
