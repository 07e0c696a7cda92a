"""A stand-in for a CUDA graph, which enforces its rules without a GPU.

Like a real graph, it replays the same operations on the same memory, and runs none of the captured Python code.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# These read a tensor's values on the host, give a result whose shape depends on them, or upload new values.
FORBIDDEN_OPS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.lift_fresh}
INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_}


def storage_address(tensor):
    return tensor.untyped_storage().data_ptr()


class FakeCudaGraph(TorchDispatchMode):
    """Records torch operations and Triton launches. Its `capture` method takes the place of `cuda_graphs()`."""

    def __init__(self, kernels):
        super().__init__()
        self._kernels = kernels
        self._recorded = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert op.overloadpacket not in FORBIDDEN_OPS, f"a captured step ran {op}"
        if op.overloadpacket in INDEXING_OPS:
            uses_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
            assert not uses_mask, "a captured step indexed with a boolean mask, which makes the host count it"
        results = op(*args, **kwargs)
        inputs = {storage_address(x) for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        allocated = [(index, x) for index, x in enumerate(tree_leaves(results)) if storage_address(x) not in inputs]

        def replay_op():
            new_results = tree_leaves(op(*args, **kwargs))
            for index, captured in allocated:
                captured.copy_(new_results[index])

        self._recorded.append(replay_op)
        return results

    def capture(self, step):
        """Records `step`, and returns a function that replays it.

        Triton kernels are recorded without being run, so anything that `step` reads back from them is garbage.
        """
        real_launch = self._kernels.launch
        real_tolist = torch.Tensor.tolist
        real_numpy = torch.Tensor.numpy
        self._kernels.launch = lambda *launch: self._recorded.append(lambda: real_launch(*launch))
        torch.Tensor.tolist = torch.Tensor.numpy = None  # these bypass the dispatcher, so calling them must fail
        try:
            with self:
                results = step()
        finally:
            self._kernels.launch = real_launch
            torch.Tensor.tolist = real_tolist
            torch.Tensor.numpy = real_numpy
        operations = self._recorded
        self._recorded = []

        def replay():
            with _disable_current_modes():
                for operation in operations:
                    operation()
            return results

        return replay
