"""The sublayers that a decoder is made of, and their caches. Each kind of sublayer is one file, with two classes.

Its spec (see `base.py`) declares its checkpoint's tensors, its sharding, its cache and its cost. The other class is a
frozen dataclass of one rank's weights, and is called with the kernels, its input rows and the batch. Under tensor
parallelism it returns this rank's partial sum.

The planner and the router read specs without torch, so these files import it and the kernels only where they load.

Shapes: T rows (tokens) in the flat batch, H hidden size. Head counts in shapes are this rank's.
"""
