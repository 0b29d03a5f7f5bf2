"""The client of the rdmakv key-value server.

with rdmakv.Client("rkv://localhost") as client:
    client.put("greeting", b"hello", ttl=60)
    client.get("greeting")
"""

from . import _native
from ._async_client import AsyncClient, AsyncScan
from ._client import Client
from ._deletion import AsyncDeletion, Deletion
from ._native import Scan
from ._types import ClientStats, Item, Namespace
from ._watch import AsyncWatcher, Event, Watcher
from .errors import (
    AbandonedError,
    BufferTooSmallError,
    BusyError,
    CorruptError,
    DeniedError,
    DeviceError,
    Error,
    ForkedError,
    FullError,
    InvalidError,
    NoResourcesError,
    NotANumberError,
    OutcomeUnknownError,
    ProtocolError,
    TensorMismatchError,
    TimedOutError,
    TooLargeError,
    UnavailableError,
    UnsupportedError,
    WrongShardError,
    WrongTypeError,
)

__version__ = _native.VERSION
__all__ = [
    "AbandonedError",
    "AsyncClient",
    "AsyncDeletion",
    "AsyncScan",
    "AsyncWatcher",
    "BufferTooSmallError",
    "BusyError",
    "Client",
    "ClientStats",
    "CorruptError",
    "Deletion",
    "DeniedError",
    "DeviceError",
    "Error",
    "Event",
    "ForkedError",
    "FullError",
    "InvalidError",
    "Item",
    "Namespace",
    "NoResourcesError",
    "NotANumberError",
    "OutcomeUnknownError",
    "ProtocolError",
    "Scan",
    "TensorMismatchError",
    "TimedOutError",
    "TooLargeError",
    "UnavailableError",
    "UnsupportedError",
    "Watcher",
    "WrongShardError",
    "WrongTypeError",
]
