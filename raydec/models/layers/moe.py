"""The mixture-of-experts (MoE) layer."""

from dataclasses import dataclass

from torch import Tensor

from raydec.models.batch import ForwardBatch
from raydec.models.layers.mlp import Mlp
from raydec_kernels import ExpertRouter, Kernels, PackedWeight


@dataclass(frozen=True)
class Moe:
    """Routes each row to its top-k experts and sums their weighted outputs, plus that of any shared expert.

    Every rank routes every row. Under expert parallelism a rank holds some experts whole, and otherwise a slice of
    each. Either way it returns a partial sum, so no all-to-all is needed.
    """

    router: ExpertRouter
    gate_up: PackedWeight  # one SwiGLU pair per local expert
    down: PackedWeight
    local_experts: range
    shared_expert: Mlp | None
    shared_expert_gate: PackedWeight | None  # [1, H] gives the logit of a sigmoid gate on the shared expert

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, active_experts: Tensor) -> Tensor:
        """[T, H] to [T, H]. Adds to `active_experts` the number of distinct experts that the rows selected."""
        topk_ids, topk_weights = kernels.route(x, self.router)
        if batch.routing_source_rows is not None:
            topk_ids = topk_ids.index_select(0, batch.routing_source_rows)
        shared_output = None
        if self.shared_expert:
            shared_output = self.shared_expert(kernels, x, batch, active_experts)
            if self.shared_expert_gate:
                shared_output = kernels.gate(shared_output, kernels.matmul(x, self.shared_expert_gate), "sigmoid")
        return kernels.experts(
            x, topk_ids, topk_weights, self.gate_up, self.down, self.local_experts, active_experts, shared_output
        )
