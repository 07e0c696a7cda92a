"""A file with one rank's weights as its kernels pack them, so that a start is one sequential read.

The file has each tensor's bytes, in the order that the loader asks for them, then an index in JSON, then `_TRAILER`.
The index has a CRC-32 for each chunk of each tensor, and says what the file was made from. A shard is only a copy: one
that is stale or damaged raises `UnusableShard`, and the rank then loads from the checkpoint.
"""

import hashlib
import json
import os
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

import raydec_kernels
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import SHARDS_FOLDER, ModelSource
from raydec_kernels import PackedWeight
from raydec_kernels.stored_weights import StoresWeights, WeightParts, dtype_name

FORMAT_VERSION = 1
_MAGIC = b"raydecsh"
_TRAILER = struct.Struct("<QII8s")  # the index's length and CRC-32, FORMAT_VERSION and _MAGIC
_CHUNK_BYTES = 4 << 20
_NUM_THREADS = 8  # they mostly wait for the disk
_MAX_CHUNKS_AHEAD = 256  # of the loader, so that its progress is near the truth


class UnusableShard(Exception):
    """Its message completes the sentence "The shard ..."."""


@cache
def _code_digest() -> str:
    """Any edit to the layers or the kernels may change the packed bytes, so a shard is tied to their source."""
    packages = (Path(__file__).parents[1], Path(raydec_kernels.__file__).parent)
    paths = [path for package in packages for path in sorted(package.rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _chunks_of(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).view(torch.uint8).split(_CHUNK_BYTES)


@dataclass(frozen=True)
class PackedShard:
    """Where one rank's shard belongs, and what it must have been made from."""

    path: Path
    made_from: dict[str, Any]
    kernels: StoresWeights

    @classmethod
    def of(cls, source: ModelSource, spec: ModelSpec, shard: Shard, kernels: StoresWeights) -> "PackedShard":
        files = source.weight_files()
        layout = f"tp{shard.tp_rank}of{shard.tp_size}-pp{shard.pp_rank}of{shard.pp_size}"
        parts = (layout, "ep" * shard.expert_parallel, spec.quantization.on_load, kernels.packing_name)
        # A hub's commit fixes its files. A folder's may be overwritten by a fine-tune of the same size.
        stamps = [[path.name, path.stat().st_size, source.commit or int(path.stat().st_mtime)] for path in files]
        made_from = {
            "version of raydec": _code_digest(),
            "config": hashlib.sha256(repr(spec).encode()).hexdigest(),
            "copy of the weights": stamps,
            "layout": [*parts],
        }
        return cls(source.small_files() / SHARDS_FOLDER / f"{'-'.join(filter(None, parts))}.bin", made_from, kernels)

    @contextmanager
    def writing(self) -> Iterator["_Writer"]:
        """Yields a `ParameterStore` that copies each parameter to the file, which appears only once it is whole."""
        self.path.parent.mkdir(exist_ok=True)
        partial = self.path.with_suffix(f".{os.getpid()}.partial")
        try:
            with partial.open("wb") as file:
                writer = _Writer(file, self.kernels)
                yield writer
                index = json.dumps({"made_from": self.made_from, "parameters": writer.records}).encode()
                file.write(index + _TRAILER.pack(len(index), zlib.crc32(index), FORMAT_VERSION, _MAGIC))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def reading(self) -> Iterator["_Reader"]:
        """Yields a `ParameterStore` that reads the file. Its weights have their values only once the block ends."""
        try:
            with self.path.open("rb") as file, ThreadPoolExecutor(_NUM_THREADS, "raydec-read") as threads:
                reader = _Reader(file.fileno(), self._read_index(file), self.kernels, threads)
                yield reader
                reader.wait(max_pending=0)
        except OSError as error:
            raise UnusableShard(f"can't be read: {error.strerror}") from error

    def _read_index(self, file: BinaryIO) -> list[dict[str, Any]]:
        index_end = file.seek(max(os.fstat(file.fileno()).st_size - _TRAILER.size, 0))
        index_bytes, checksum, version, magic = _TRAILER.unpack(file.read().rjust(_TRAILER.size))
        if magic != _MAGIC or index_bytes > index_end:
            raise UnusableShard("is cut off")
        if version != FORMAT_VERSION:
            raise UnusableShard(f"is of format {version}, and this raydec reads {FORMAT_VERSION}")
        text = os.pread(file.fileno(), index_bytes, index_end - index_bytes)
        if zlib.crc32(text) != checksum:
            raise UnusableShard("is damaged")
        index = json.loads(text)
        for what, expected in self.made_from.items():
            if index["made_from"].get(what) != expected:
                raise UnusableShard(f"was made for another {what}")
        return list(index["parameters"])


class _Writer:
    def __init__(self, file: BinaryIO, kernels: StoresWeights) -> None:
        self.records: list[dict[str, Any]] = []
        self._file = file
        self._kernels = kernels

    def _write_tensor(self, tensor: Tensor) -> dict[str, Any]:
        checksums = []
        for chunk in _chunks_of(tensor.contiguous()):
            data = chunk.cpu().numpy().data
            self._file.write(data)
            checksums.append(zlib.crc32(data))
        return {"shape": list(tensor.shape), "dtype": dtype_name(tensor.dtype), "checksums": checksums}

    def _write_weight(self, weight: PackedWeight) -> dict[str, Any]:
        options, tensors = self._kernels.to_parts(weight.data)
        return {
            "sizes": [weight.num_matrices, weight.out_features, weight.in_features, weight.nbytes],
            "options": options,
            "tensors": {name: self._write_tensor(tensor) for name, tensor in tensors.items()},
        }

    def __call__(self, key: str, load: Callable[[], Any]) -> Any:
        value = load()
        if isinstance(value, Tensor):
            self.records.append({"key": key, "vector": self._write_tensor(value)})
        else:
            self.records.append({"key": key, "weights": list(map(self._write_weight, value))})
        return value


class _Reader:
    """Allocates each tensor when it is asked for, and has threads fill it while the loader goes on."""

    def __init__(
        self, descriptor: int, records: list[dict[str, Any]], kernels: StoresWeights, threads: ThreadPoolExecutor
    ) -> None:
        self._descriptor = descriptor
        self._records = iter(records)
        self._kernels = kernels
        self._threads = threads
        self._offset = 0
        self._pending: deque[Future[None]] = deque()

    def wait(self, max_pending: int) -> None:
        while len(self._pending) > max_pending:
            self._pending.popleft().result()

    @torch.inference_mode()  # the loader's thread may have allocated the chunk in that mode
    def _fill(self, chunk: Tensor, offset: int, checksum: int) -> None:
        on_host = chunk if chunk.is_cpu else torch.empty_like(chunk, device="cpu")
        data = on_host.numpy().data
        if os.preadv(self._descriptor, [data], offset) != len(data) or zlib.crc32(data) != checksum:
            raise UnusableShard("is damaged")
        if on_host is not chunk:
            chunk.copy_(on_host)

    def _read_tensor(self, record: dict[str, Any], is_needed_now: bool = False) -> Tensor:
        tensor = self._kernels.empty_weight(tuple(record["shape"]), getattr(torch, record["dtype"]))
        for chunk, checksum in zip(_chunks_of(tensor), record["checksums"], strict=True):
            if is_needed_now:
                self._fill(chunk, self._offset, checksum)
            else:
                self.wait(_MAX_CHUNKS_AHEAD)
                self._pending.append(self._threads.submit(self._fill, chunk, self._offset, checksum))
            self._offset += len(chunk)
        return tensor

    def _read_weight(self, record: dict[str, Any]) -> PackedWeight:
        tensors = {name: self._read_tensor(each) for name, each in record["tensors"].items()}
        return PackedWeight(self._kernels.from_parts(WeightParts(record["options"], tensors)), *record["sizes"])

    def __call__(self, key: str, load: Callable[[], Any]) -> Any:
        record = next(self._records, {})
        if record.get("key") != key:
            raise UnusableShard(f"has no {key} where this model needs it")
        if "vector" in record:  # a layer may compute with a vector as it loads
            return self._read_tensor(record["vector"], is_needed_now=True)
        return list(map(self._read_weight, record["weights"]))
