"""What an engine needs to know of a drafter that has been loaded for it."""

from dataclasses import dataclass

from raydec.core.speculation.cost_model import ModelCost


@dataclass(frozen=True)
class LoadedDrafter:
    """The defaults describe a drafter that has no model."""

    location: str = ""  # its folder or hub id
    cost: ModelCost | None = None
    trained_acceptance: float = 0.0  # of its first draft token, if raydec trained it
    suits_target: bool = True  # False if it was trained for other weights
