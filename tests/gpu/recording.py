"""A CUDA graph's rules, without a GPU: a recording replays the same operations on the same memory, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# These read a value on the host, size their result by one, or bring new values up from the host.
FORBIDDEN = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.lift_fresh}


class Recording(TorchDispatchMode):
    def __init__(self, kernels):
        super().__init__()
        self.kernels, self.steps = kernels, []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function.overloadpacket not in FORBIDDEN, f"a captured step ran {function}"
        if function.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            assert all(index is None or index.dtype != torch.bool for index in arguments[1]), "a mask's count was read"
        results = function(*arguments, **options or {})
        inputs = {x.untyped_storage().data_ptr() for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)}
        new = [(at, x) for at, x in enumerate(tree_leaves(results)) if x.untyped_storage().data_ptr() not in inputs]

        def again():
            fresh = tree_leaves(function(*arguments, **options or {}))
            for at, kept in new:
                kept.copy_(fresh[at])

        self.steps.append(again)
        return results

    def capture(self, step):
        """Kernels are noted and not run, so whatever the step reads back from them now is garbage."""
        launch, to_list, to_numpy = self.kernels.launch, torch.Tensor.tolist, torch.Tensor.numpy
        self.kernels.launch = lambda *call: self.steps.append(lambda: launch(*call))
        torch.Tensor.tolist = torch.Tensor.numpy = None
        try:
            with self:
                results = step()
        finally:
            self.kernels.launch, torch.Tensor.tolist, torch.Tensor.numpy = launch, to_list, to_numpy
        steps, self.steps = self.steps, []

        def replay():
            with _disable_current_modes():
                for each in steps:
                    each()
            return results

        return replay
