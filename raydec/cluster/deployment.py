"""The description of a deployment that every one of its processes receives."""

from dataclasses import dataclass, field

from raydec.core.settings import ServeSettings
from raydec.engine.startup.resolved_config import ResolvedConfig

# The names that Ray Serve knows the application and its Serve deployments by.
APP_NAME = "raydec"
ROUTER_NAME = "Router"
REPLICA_NAME = "Replica"
LEARNING_NAME = "Learning"

SHARED_RANK_CPUS = 0.05  # the nominal reservation of a rank that shares its cores with other ranks


@dataclass(frozen=True)
class Deployment:
    """One served model: its resolved config, and the Ray resources that each of its processes reserves."""

    id: str  # separates this deployment's entries in the status store from those of any other
    resolved: ResolvedConfig
    key_digest: bytes | None = field(repr=False)  # a hash of the API key; the key itself is never sent to an actor
    admin_key_digest: bytes | None = field(default=None, repr=False)
    initial_replicas: int = 1

    @property
    def settings(self) -> ServeSettings:
        assert isinstance(self.resolved.settings, ServeSettings)
        return self.resolved.settings

    @property
    def ranks_per_host(self) -> int:
        return self.settings.ranks_per_host or self.settings.num_ranks

    @property
    def rank_cpus(self) -> float:
        """The CPUs that one rank reserves from Ray.

        A rank reserves whole cores only when `threads` is set on an existing cluster. Otherwise ranks share cores, so
        that `--tp 4` fits on a two-core machine.
        """
        if self.settings.threads and self.settings.address:
            return self.settings.threads
        return SHARED_RANK_CPUS

    @property
    def overlaps_device(self) -> bool:
        """Whether rank 0 processes one step's output on the CPU while the GPU runs the next step.

        Pipeline parallelism doesn't need this, since it already keeps another forward pass in flight.
        """
        return self.resolved.on_gpu and self.settings.pp == 1

    @property
    def drafters_can_change(self) -> bool:
        return bool(self.settings.learn or self.admin_key_digest)

    @property
    def has_drafter_actor(self) -> bool:
        return self.settings.drafter != "none" and self.settings.drafter_mode == "actor"
