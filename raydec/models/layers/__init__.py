"""The layers that a decoder is made of, and their caches.

A layer is a frozen dataclass of one rank's weights, and is called with the kernels, its input rows and the batch.
Under tensor parallelism it returns this rank's partial sum. Each kind of attention allocates its own kind of cache.

Shapes: T rows (tokens) in the flat batch, H hidden size. Head counts in shapes are this rank's.
"""
