"""The messages that a deployment's processes send each other, and the records in its status store."""

from msgspec import Struct

from raydec.cluster.transport.channel import Address
from raydec.core.request import EngineRequest, RequestUpdate, SpeculationStats
from raydec.core.routing.demand import Demand
from raydec.core.routing.rate_limits import CallerUsage
from raydec.core.routing.service_rate import ServiceRate
from raydec.core.speculation.loaded_drafter import LoadedDrafter
from raydec.core.speculation.proposal import DraftRequest, DraftResult
from raydec.core.timeline import RequestTimeline
from raydec.training.live.folder import LearningProgress

# The result of a handle call that reached the wrong replica, or one that is shutting down. The attempt never started.
MISDIRECTED = "misdirected"
# The result of one that outlasted its replica's drain. Its request is no suspect.
DRAINED = "the replica was drained"

# From a replica actor to its rank 0


class Submit(Struct, tag=True):
    """Adds a request to the engine."""

    request: EngineRequest
    router_address: Address  # where rank 0 sends the request's tokens
    traced: bool


class Cancel(Struct, tag=True):
    request_id: str


class DrafterLost(Struct, tag=True):
    """Tells rank 0 to drop its connection to the drafter actor, which is being replaced."""


class TakeProfile(Struct, tag=True):
    """Tells rank 0 to profile its next steps. It ends sooner if the engine runs out of work."""

    num_steps: int
    wait_seconds: float  # for the first of them


EngineCommand = Submit | Cancel | DrafterLost | TakeProfile

# From rank 0 to its replica actor


class RequestEnded(Struct, tag=True):
    """A request has left the engine, finished or cancelled, so its handle call can be closed."""

    request_id: str
    timeline: RequestTimeline | None  # if it was traced


class EngineReport(Struct, tag=True):
    """The engine's load and metrics, sent a few times a second. The first one shows that the engine is ready."""

    num_running: int
    free_cache_tokens: int  # in the KV cache
    service_rate: ServiceRate
    metrics: dict[str, float]
    speculation: SpeculationStats  # since the engine started


class Profile(Struct, tag=True):
    trace: bytes  # gzipped JSON in Chrome's trace format; empty if there is none
    problem: str | None = None


EngineMessage = RequestEnded | EngineReport | Profile

# From rank 0 to a router

RequestUpdates = list[RequestUpdate]

# Between rank 0 and the drafter actor


class DrafterReady(Struct):
    """The drafter has loaded, and listens for rank 0's RPC connection at this address."""

    address: Address
    drafters: dict[str, LoadedDrafter] = {}  # by name


class DraftRpcRequest(Struct):
    released: list[str]  # the ids of requests that have ended since the last RPC
    draft_requests: list[DraftRequest]  # each holds only the tokens and pages that the drafter hasn't been sent


class DraftRpcReply(Struct):
    result: DraftResult
    num_requests: int  # requests that the drafter holds state for


# In the status store


class Process(Struct):
    pid: int
    node: str


class DrafterChange(Struct):
    """An operator's latest change to the drafter of one name."""

    drafter: str | None  # as `--drafter` would give it; None removes it
    revision: str  # differs for each change, so that loading a folder again reads it again


class DrafterSet(Struct):
    """The drafters that a replica has, or should have."""

    drafters: dict[str, str]  # by name
    revisions: dict[str, str] = {}  # of the operator's changes, by name
    version: int | None = None  # of the default drafter, if it was learnt


class DrafterRefusal(Struct):
    drafter_set: DrafterSet
    cause: str  # why it could not be loaded


class ReplicaStatus(Struct):
    """What a replica publishes for the routers and for the command that launched it."""

    heartbeat: int = 0  # rises with each publication
    pid: int | None = None
    ready: bool = False
    ready_at: float = 0.0  # in seconds since the epoch
    draining: bool = False  # by its own decision or an operator's, which Serve knows nothing of
    phase: str = "import"  # of start-up
    progress: float = 0.0  # the fraction of the weights that is loaded
    error: str | None = None  # why its last try to start failed
    ranks: list[Process] = []
    drafters: list[Process] = []
    streams: dict[str, int] = {}  # open handle calls, by router
    report: EngineReport | None = None
    cold_start: dict[str, float] = {}  # seconds, by start-up phase
    drafter_restarts: int = 0
    drafter_set: DrafterSet | None = None  # that its drafter actors run
    drafter_refusal: DrafterRefusal | None = None
    learning: LearningProgress | None = None  # as it last read it from the folder


STOP_REQUEST_NAME = "all"  # a deployment has at most one


class StopRequest(Struct):
    """Tells the routers to refuse new requests."""

    at_once: bool  # and to end those that they have


class RouterStatus(Struct):
    """What a router publishes for the other routers and for the autoscaler."""

    heartbeat: int
    queued: int
    demand: Demand
    service_rate: ServiceRate | None  # the mean over the replicas
    metrics: str  # in Prometheus' text format
    cold_start_seconds: float = 0.0
    usage: dict[str, CallerUsage] = {}  # by caller name
    num_requests: int = 0  # queued or running
    stop_request: StopRequest | None = None  # that it has acted on
