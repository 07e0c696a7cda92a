"""What the processes of a deployment send each other."""

from msgspec import Struct

from raydec.cluster.transport.channel import Address
from raydec.core.request import EngineRequest, RequestUpdate
from raydec.core.routing.scaling import Demand, ServiceRate
from raydec.core.speculation.proposal import DraftRequest, DraftResult
from raydec.core.timeline import Timeline

MISDIRECTED = "misdirected"  # a replica's answer to a call that it never started

# Replica to rank 0


class Submit(Struct, tag=True):
    request: EngineRequest
    router: Address  # tokens go straight there
    traced: bool


class Cancel(Struct, tag=True):
    request_id: str


class DrafterLost(Struct, tag=True):
    pass


# Rank 0 to its replica


class Ended(Struct, tag=True):
    request_id: str
    timeline: Timeline | None


class EngineReport(Struct, tag=True):
    running: int
    free_tokens: int
    service: ServiceRate
    metrics: dict[str, float]


# Rank 0 to a router

Tokens = list[RequestUpdate]

# Rank 0 to the drafter, and back


class DraftRpcRequest(Struct):
    released: list[str]
    draft_requests: list[DraftRequest]  # each holds only the tokens that the drafter hasn't been sent


class DrafterReady(Struct):
    address: Address


class DraftRpcReply(Struct):
    drafted: DraftResult
    holding: int  # requests that the drafter has state for


# On the board


class Process(Struct):
    pid: int
    node: str


class ReplicaStatus(Struct):
    heartbeat: int = 0  # rises while the replica lives
    pid: int | None = None
    ready: bool = False
    phase: str = "import"
    progress: float = 0.0
    error: str | None = None
    ranks: list[Process] = []
    drafters: list[Process] = []
    streams: dict[str, int] = {}  # by router
    report: EngineReport | None = None
    cold_start: dict[str, float] = {}
    drafter_restarts: int = 0


class RouterStatus(Struct):
    heartbeat: int
    queued: int
    demand: Demand
    service: ServiceRate | None
    metrics: str
