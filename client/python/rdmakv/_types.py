"""The types of arguments and results."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from mmap import mmap
from os import PathLike
from typing import Any, Protocol, TypeAlias, TypedDict


class _Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class _Array(Protocol):
    """An array or a tensor. Before Python 3.12, no method marks a buffer."""

    def __array__(self) -> Any: ...


class _DLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


Key: TypeAlias = str | bytes
Memory: TypeAlias = (
    "bytes | bytearray | memoryview | array[Any] | mmap | _Buffer | _Array | _DLPack"
)
Value: TypeAlias = "Memory | Sequence[Value]"  # a list or tuple stands for its parts, joined
Tensors: TypeAlias = "_Array | _DLPack | Sequence[Tensors]"
_Table: TypeAlias = "Mapping[str, Value] | Mapping[bytes, Value] | Mapping[Key, Value]"
Pairs: TypeAlias = "_Table | Iterable[tuple[Key, Value]]"
Fields: TypeAlias = Mapping[str, Key] | Mapping[bytes, Key] | Mapping[Key, Key]
Path: TypeAlias = str | PathLike[str]
Seconds: TypeAlias = float | timedelta
Ttls: TypeAlias = "Seconds | None | Sequence[Seconds | None] | _Array"  # one, or one for each key


@dataclass(frozen=True, slots=True)
class Item:
    value: bytes | None  # None if it was not asked for, or has not changed
    size: int  # of the whole value
    version: int
    ttl: float | None  # seconds left; None for a key that never expires


@dataclass(frozen=True, slots=True)
class Namespace:
    name: str
    id: int  # stays with its keys through a swap
    settled: bool  # False while a change has reached only some of the shards
    shards: int
    memory_bytes: int  # promised on each of them; the rest are sums
    used_bytes: int
    keys: int  # in memory
    hits: int
    misses: int
    evictions: int

    @property
    def hit_ratio(self) -> float | None:
        """None before its first read."""
        return self.hits / (self.hits + self.misses) if self.hits or self.misses else None


class ClientStats(TypedDict):
    transport: str
    reason: str
    reads: int
    one_sided: int
    warm: int
    retries: int
    requests: int
    round_trips: int
    rdma_reads: int
    doorbells: int
    direct_bytes: int
    reconnects: int
    direct_sent_bytes: int
    rails: int
