"""How a matmul is cut into programs, by architecture and weight shape.

The runs that a sum is split into follow from those alone, so all replicas round alike. `selftest --tune` changes
only what leaves the order of a sum as it is.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

from raydec_kernels.gpu.packing import Packed

NARROW, WIDE = 16, 64  # tokens in a tile
_VERSION = 1


class Architecture(NamedTuple):
    processors: int
    shared_bytes: int  # that one program may use


ARCHITECTURES = {86: Architecture(82, 99 << 10), 90: Architecture(132, 227 << 10), 100: Architecture(148, 227 << 10)}


class Tile(NamedTuple):
    outputs: int
    warps: int
    stages: int


CANDIDATES = [Tile(outputs, warps, stages) for outputs, warps in ((64, 4), (128, 4), (128, 8)) for stages in (2, 3, 5)]


def tuning_file() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "raydec", "gpu-tiles.json")


class TileTable:
    def __init__(self, architecture: int, file: Path | None = None) -> None:
        self.architecture, self.tuned = architecture, dict[str, Tile]()
        self.limits = ARCHITECTURES.get(architecture, ARCHITECTURES[100 if architecture == 103 else 86])
        if file and file.exists():
            try:
                saved = json.loads(file.read_bytes())
                self.tuned = {key: CANDIDATES[CANDIDATES.index(Tile(*tile))] for key, tile in saved["tiles"].items()}
                if saved["version"] != _VERSION:
                    raise ValueError(f"its version is {saved['version']}")
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"{file} is not a table of tiles, so delete it: {error}") from error

    def key(self, packed: Packed, tokens: int) -> str:
        pieces, outputs = packed.codes.shape[:2]
        return f"sm_{self.architecture} {packed.kind} {pieces}x{outputs}x{packed.padded} by {tokens}"

    def tile(self, packed: Packed, tokens: int) -> Tile:
        roomy = self.limits.shared_bytes > 200 << 10 and packed.dot.itemsize == 2
        usual = Tile(64, 4, 5 if roomy else 2) if tokens == NARROW else Tile(128, 8, 3) if roomy else Tile(64, 4, 2)
        return self.tuned.get(self.key(packed, tokens), usual)

    def splits(self, packed: Packed) -> int:
        """Enough that one token's programs fill the device twice, while each has a few blocks to read."""
        pieces, outputs = packed.codes.shape[:2]
        wanted = 2 * self.limits.processors // -(-outputs // 64)
        return max(min(wanted, packed.padded // 512, 8), 1) if pieces == 1 else 1

    def save(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        (partial := file.with_suffix(f".{os.getpid()}")).write_text(
            json.dumps({"version": _VERSION, "tiles": self.tuned})
        )
        partial.replace(file)
