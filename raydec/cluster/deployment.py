"""What every process of one deployment is given."""

from dataclasses import dataclass, field

from raydec.core.settings import ServeSettings
from raydec.engine.startup.resolved_config import ResolvedConfig

APP_NAME, ROUTER_NAME, REPLICA_NAME = "raydec", "Router", "Replica"


@dataclass(frozen=True)
class Deployment:
    id: str
    resolved: ResolvedConfig
    key_digest: bytes | None = field(repr=False)

    @property
    def settings(self) -> ServeSettings:
        assert isinstance(self.resolved.settings, ServeSettings)
        return self.resolved.settings

    @property
    def ranks_per_host(self) -> int:
        return self.settings.ranks_per_host or self.settings.ranks

    @property
    def rank_cpus(self) -> float:
        """What a rank reserves from Ray. Unless told its threads it shares cores, so that --tp 4 fits on two."""
        return self.settings.threads if self.settings.threads and self.settings.address else 0.05

    @property
    def drafter_gpus(self) -> float:
        """A draft model's share of rank 0's GPU. Ray fills a partly taken GPU first, so the two end up together."""
        return 0.25 if self.resolved.on_gpu and self.resolved.draft_models and self.has_drafter_actor else 0.0

    def rank_gpus(self, index: int) -> float:
        return float(self.resolved.on_gpu) - (0.0 if index else self.drafter_gpus)

    @property
    def overlaps_device(self) -> bool:
        """Whether a step's tokens are passed on during the next pass. A pipeline has another pass running anyway."""
        return self.resolved.on_gpu and self.settings.pp == 1

    @property
    def has_drafter_actor(self) -> bool:
        return self.settings.drafter != "none" and self.settings.drafter_mode == "actor"
