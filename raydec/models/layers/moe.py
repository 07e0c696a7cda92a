"""The mixture-of-experts (MoE) layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from raydec.models.layers.base import AnyMlpSpec, LayerSite, LoadContext
from raydec.models.layers.mlp import MlpSpec
from raydec.models.sharding import Shard
from raydec.models.weights.tensor_slice import TensorSlice, slice_of
from raydec.models.weights.weight_map import WeightMap, biases_of, first_present, is_present

if TYPE_CHECKING:
    from torch import Tensor

    from raydec.models.batch import ForwardBatch
    from raydec_kernels import Kernels, MoeWeights


@dataclass(frozen=True)
class ExpertNames:
    """One convention for naming an MoE layer's tensors, relative to the layer's prefix.

    With `gate_up`, one tensor stacks all experts: [experts, 2 * intermediate size, hidden size], gate rows first.
    With `gate` and `up`, each expert has its own tensors, and `{}` in a name stands for the expert's index.
    """

    router: str
    down: str
    gate_up: str | None = None
    gate: str | None = None
    up: str | None = None
    interleaved: bool = False  # as in gpt-oss: gate and up rows alternate
    transposed: bool = False  # unquantised matrices are stored as [inputs, outputs]


@dataclass(frozen=True, kw_only=True)
class MoeSpec(AnyMlpSpec):
    """A mixture of SwiGLU experts with top-k routing, and optionally a shared expert that every token passes through.

    Fields that end in `names` list alternatives. The loader takes the first that the checkpoint has.
    """

    num_experts: int
    top_k: int
    intermediate_size: int  # of one routed expert
    names: tuple[ExpertNames, ...]
    norm_topk_prob: bool = True  # a token's top-k weights are scaled to sum to 1
    # A sigmoid router adds this bias to its scores when it selects experts. With no names, routing is by softmax.
    correction_bias_names: tuple[str, ...] = ()
    num_expert_groups: int = 1
    topk_groups: int = 1  # a token's experts all come from this many groups
    routed_scaling_factor: float = 1.0  # multiplies the top-k weights
    softcap: float = 0.0  # the tanh cap on router logits; 0 means none
    bias: bool = False  # on the router and on the experts
    clamp: tuple[float, float] | None = None  # (alpha, limit) of gpt-oss's clamped SwiGLU
    shared_intermediate_size: int = 0  # 0 means no shared expert
    shared_names: tuple[str, ...] = ("shared_expert", "shared_experts")
    shared_gate: bool = False  # a sigmoid gate scales the shared expert's output

    def can_split(self, tp: int, expert_parallel: bool) -> bool:
        """Whether every rank would get at least one column, or one expert. The split need not be even."""
        if self.shared_intermediate_size and tp > self.shared_intermediate_size:
            return False
        return tp <= (self.num_experts if expert_parallel else self.intermediate_size)

    def local_experts(self, shard: Shard) -> range:
        """The experts that a rank holds, whole or in part."""
        return shard.local_range(self.num_experts) if shard.expert_parallel else range(self.num_experts)

    def _stored_names(self, site: LayerSite) -> ExpertNames:
        """Qwen3-VL's checkpoints and transformers give one name to matrices that are each other's transpose."""
        for names in self.names:
            down = site.prefix + names.down.format(0)
            entry = site.present.get(down) if isinstance(site.present, Mapping) else None
            is_transposed = entry is None or entry.shape[-2:] == (self.intermediate_size, site.hidden_size)
            if is_present(down, site.present) and (is_transposed or not names.transposed):
                return names
        return self.names[0]

    def _routed_experts_map(self, names: ExpertNames, site: LayerSite) -> WeightMap:
        """The router, which every rank holds whole, and this rank's experts or slices of experts."""
        prefix = site.prefix
        hidden_size = site.hidden_size
        shard = site.shard

        def per_expert(
            name: str | None, *shape: int, rows: range | None = None, columns: range | None = None
        ) -> TensorSlice:
            is_matrix = len(shape) == 2
            return replace(
                slice_of(f"{prefix}{name}", *shape, rows=rows, columns=columns, linear=is_matrix),
                experts=self.local_experts(shard),
                num_stacked=self.num_experts if names.gate_up else 0,
                transposed=is_matrix and names.transposed,
            )

        local = (
            range(self.intermediate_size) if shard.expert_parallel else shard.local_mlp_columns(self.intermediate_size)
        )
        gate_rows = up_rows = local
        if names.interleaved:
            gate_rows = range(2 * local.start, 2 * local.stop, 2)
            up_rows = range(2 * local.start + 1, 2 * local.stop, 2)
        elif names.gate_up:
            up_rows = range(self.intermediate_size + local.start, self.intermediate_size + local.stop)
        num_rows = 2 * self.intermediate_size if names.gate_up else self.intermediate_size
        weight_map = {
            "router": [slice_of(prefix + names.router, self.num_experts, hidden_size)],
            "expert_gate": [per_expert(names.gate_up or names.gate, num_rows, hidden_size, rows=gate_rows)],
            "expert_up": [per_expert(names.gate_up or names.up, num_rows, hidden_size, rows=up_rows)],
            "expert_down": [per_expert(names.down, hidden_size, self.intermediate_size, columns=local)],
        }
        if self.bias:
            weight_map["router_bias"] = biases_of(weight_map["router"])
            weight_map["expert_gate_bias"] = [
                per_expert(f"{names.gate_up}_bias", num_rows, rows=gate_rows),
                per_expert(f"{names.gate_up}_bias", num_rows, rows=up_rows),
            ]
            if shard.expert_parallel or shard.tp_rank == 0:  # of the ranks that share an expert, only one adds its bias
                weight_map["expert_down_bias"] = [per_expert(f"{names.down}_bias", hidden_size)]
        return weight_map

    def weight_map(self, site: LayerSite) -> WeightMap:
        prefix = site.prefix
        weight_map = self._routed_experts_map(self._stored_names(site), site)
        if self.correction_bias_names:
            bias_name = first_present((prefix + name for name in self.correction_bias_names), site.present)
            weight_map["correction_bias"] = [slice_of(bias_name, self.num_experts)]
        if self.shared_intermediate_size:  # the shared expert takes the keys of a dense MLP
            shared_prefixes = (f"{prefix}mlp.{name}." for name in self.shared_names)
            shared_prefix = first_present(shared_prefixes, site.present, "down_proj.weight")
            weight_map |= MlpSpec(self.shared_intermediate_size).weight_map_at(shared_prefix, site)
        if self.shared_gate:
            weight_map["shared_expert_gate"] = [slice_of(f"{prefix}mlp.shared_expert_gate.weight", 1, site.hidden_size)]
        return weight_map

    def load(self, context: LoadContext) -> Moe:
        from raydec_kernels import ExpertRouter, MoeWeights, SharedExpert

        parameters = context.parameters
        router = ExpertRouter(
            weight=parameters.pack_weight("router"),
            top_k=self.top_k,
            normalize=self.norm_topk_prob,
            correction_bias=parameters.read_optional_vector("correction_bias"),
            num_groups=self.num_expert_groups,
            topk_groups=self.topk_groups,
            scale=self.routed_scaling_factor,
            softcap=self.softcap,
        )
        gate_up = parameters.pack_weight("expert_gate", "expert_up", self.clamp)
        down = parameters.pack_weight("expert_down")
        shared_expert = None
        if self.shared_intermediate_size:
            mlp = MlpSpec(self.shared_intermediate_size).load(context)
            gate = parameters.pack_weight("shared_expert_gate") if self.shared_gate else None
            shared_expert = SharedExpert(mlp.gate_up, mlp.down, gate)
        local_experts = self.local_experts(context.shard)
        return Moe(
            MoeWeights(
                router=router, gate_up=gate_up, down=down, local_experts=local_experts, shared_expert=shared_expert
            )
        )

    def kernel_checks(self, cache_dtype: str, context_parallel: bool) -> set[str]:
        return {"int4 experts, by sigmoid" if self.correction_bias_names else "experts"}

    @property
    def num_launches(self) -> int:
        return 4  # with any shared expert


@dataclass(frozen=True)
class Moe:
    """Routes each row to its top-k experts and sums their weighted outputs, plus that of any shared expert.

    Every rank routes every row. Under expert parallelism a rank holds some experts whole, and otherwise a slice of
    each. Either way it returns a partial sum, so no all-to-all is needed.
    """

    weights: MoeWeights

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, active_experts: Tensor) -> Tensor:
        """[T, H] to [T, H], or on a GPU to its parts. Adds the number of distinct experts to `active_experts`."""
        return kernels.moe(x, self.weights, active_experts, batch.routing_source_rows)
