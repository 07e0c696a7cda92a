"""A rank that holds several gates, so that one server can compare them. A request's priority picks its gate."""

from dataclasses import replace

from loadtests.mispricing import misprice
from raydec.cluster.replica.rank import Rank
from raydec.core.request import EngineRequest
from raydec.core.speculation.adaptive_gate import AdaptiveGate
from raydec.core.speculation.gate import FixedGate, Gate
from raydec.core.speculation.proposal import Drafter, DraftRequest, DraftResult
from raydec.engine.engine import Engine
from raydec.engine.protocols import Executor
from raydec.engine.startup.build import build_gate
from raydec.engine.startup.warm_up import warm_up

FIXED_DEPTHS = {"off": 0, "depth 1": 1, "depth 3": 3, "depth 8": 8}
COST_ERRORS = {"gate": 1.0, "drafts look 5 times cheaper": 0.2, "drafts look 5 times dearer": 5.0}
CONTENDERS = [*FIXED_DEPTHS, *COST_ERRORS]  # a contender's index is its requests' priority


class SwitchingRank(Rank):
    """Steps with the gate of the latest request, so requests that run together must be of one contender."""

    def _build_engine(self, executor: Executor, drafter: Drafter | None) -> Engine:
        assert drafter
        engine = super()._build_engine(executor, drafter)
        gates: list[Gate] = [FixedGate(depth) for depth in FIXED_DEPTHS.values()]
        for cost_error in COST_ERRORS.values():
            gate = build_gate(self._resolved)
            assert isinstance(gate, AdaptiveGate)
            warm_up(executor, [gate.step_cost] if isinstance(gate, AdaptiveGate) else [], self._resolved.limits)
            if cost_error != 1:
                misprice(gate, cost_error)
            gates.append(gate)
        add = engine.add
        propose = drafter.propose

        def add_and_switch(request: EngineRequest) -> None:
            engine.gate = gates[request.priority]
            add(request)

        def propose_uncached(draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
            """Makes a draft model read every prompt, although another contender has just had it read the same one."""
            return propose([replace(each, cache_salt=each.request_id.encode()) for each in draft_requests], timeout)

        vars(engine)["add"] = add_and_switch
        vars(drafter)["propose"] = propose_uncached
        return engine
