"""How a matmul is cut into programs, by architecture and weight shape.

The runs that a sum is split into follow from those alone, so all replicas round alike. `selftest --tune` changes
only what leaves the order of a sum as it is.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

from raydec_kernels.interface import PackedWeight

NARROW = 16  # tokens in a decode's tile
MOST_SPLITS = 8
_VERSION = 2


class Architecture(NamedTuple):
    processors: int
    shared_bytes: int  # that one program may use


ARCHITECTURES = {86: Architecture(82, 99 << 10), 90: Architecture(132, 227 << 10), 100: Architecture(148, 227 << 10)}


class Tile(NamedTuple):
    tokens: int
    outputs: int
    warps: int
    stages: int


def candidates(tokens: int) -> list[Tile]:
    return [Tile(tokens, *size, stages) for size in ((64, 4), (128, 4), (128, 8)) for stages in (2, 3, 4, 5)]


def tuning_file() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "raydec", "gpu-tiles.json")


class TileTable:
    def __init__(self, architecture: int, file: Path | None = None) -> None:
        self.architecture, self.tuned = architecture, dict[str, Tile]()
        self.limits = ARCHITECTURES.get(architecture, ARCHITECTURES[100 if architecture == 103 else 86])
        if file and file.exists():
            try:
                saved = json.loads(file.read_bytes())
                if saved["version"] not in (1, _VERSION):
                    raise ValueError(f"its version is {saved['version']}")
                for key, tile in saved["tiles"].items():  # version 1 has the tokens only in the key
                    known = candidates(tokens := int(key.split()[-1]))
                    self.tuned[key] = known[known.index(Tile(tokens, *tile[-3:]))]
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"{file} is not a table of tiles, so delete it: {error}") from error

    def key(self, weight: PackedWeight, height: int) -> str:
        outputs = weight.data.codes.shape[2]
        return f"sm_{self.architecture} {weight.data.kind} {weight.count}x{outputs}x{weight.inputs} by {height}"

    def tile(self, weight: PackedWeight, tokens: int, grouped: bool = False) -> Tile:
        roomy = self.limits.shared_bytes > 200 << 10 and weight.data.dot.itemsize == 2
        if tokens <= NARROW:
            usual = Tile(NARROW, 64, 4, 4 if roomy else 2)
        else:
            usual = Tile(64, 128, 8, 3) if roomy else Tile(64, 64, 4, 2)
        return self.tuned.get(self.key(weight, usual.tokens), usual)

    def attention(self, size: int) -> Tile:
        """Of rows by keys, for heads of this size."""
        rows, stages = 16 if size > 256 else 32 if size > 128 else 64, 3 if self.limits.shared_bytes > 200 << 10 else 2
        return Tile(rows, 32 if size > 64 else 64, 8 if size > 128 else 4, stages)

    def splits(self, weight: PackedWeight) -> int:
        """Enough that one token's programs fill the device twice, while each has a few blocks to read."""
        pieces, blocks, outputs = weight.data.codes.shape[:3]
        wanted = (
            (2 if weight.data.kind == "float" else 4) * self.limits.processors // -(-outputs // 64) // min(pieces, 8)
        )
        return max(min(wanted, blocks // 4, MOST_SPLITS), 1)

    def save(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        (partial := file.with_suffix(f".{os.getpid()}")).write_text(
            json.dumps({"version": _VERSION, "tiles": self.tuned})
        )
        partial.replace(file)
