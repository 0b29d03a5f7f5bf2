"""The request protocol on a bare socket, for tests that must say what the library never would."""

import hashlib
import hmac
import socket
import struct
from typing import NamedTuple

from .process import PATIENCE_S

HEADER = struct.Struct("<IBBHIHHIIQQq")
HELLO, PING, GET, PUT, DELETE, ADD, EXPIRE, PIECE, SCAN, FLUSH, STATS, BACKUP, USE, GOODBYE = range(
    1, 15
)
MAP, CLUSTER, FOLLOW, FETCH, ACK, PROOF, STAGE, CANCEL = range(15, 23)
WATCH, PIN, DELETE_PREFIX = range(23, 26)
CONTROL = 27
MORE, ABORT, STAGED = 1 << 15, 1 << 14, 1 << 10
MAGIC = 0x31564B52
VERSION = 2
FRAME_BYTES_MAX = 128 * 1024


class Reply(NamedTuple):
    type: int
    status: int
    flags: int
    id: int
    size: int
    version: int
    number: int
    data: bytes
    key: bytes


def frame(
    kind: int,
    key: bytes = b"",
    data: bytes = b"",
    *,
    id: int = 1,
    status: int = 0,
    flags: int = 0,
    size: int = 0,
    version: int = 0,
    number: int = 0,
    claimed_bytes: int | None = None,
    claimed_key_bytes: int | None = None,
) -> bytes:
    total = HEADER.size + len(key) + len(data) if claimed_bytes is None else claimed_bytes
    key_bytes = len(key) if claimed_key_bytes is None else claimed_key_bytes
    header = HEADER.pack(total, kind, status, flags, id, key_bytes, 0, 0, 0, size, version, number)
    return header + key + data


def hello(
    magic: int = MAGIC,
    version: int = VERSION,
    proof: bytes = b"",
    challenge: bytes = b"",
    features: int = 0,
) -> bytes:
    data = struct.pack("<IHHQ32s", magic, version, version, features, challenge)
    return frame(HELLO, proof, data)


def prove(secret: bytes, transport: str, challenge: bytes, side: str = "rdmakv") -> bytes:
    """A server's `side` is "rdmakv server"."""
    message = f"{side} {transport} ".encode() + challenge
    return hmac.digest(hashlib.sha256(secret).digest(), message, "sha256")


class RawConnection:
    def __init__(
        self, address: str | tuple[str, int], greet: bool = True, secret: bytes = b""
    ) -> None:
        """`address` is the path of a Unix socket, or a host and port."""
        if isinstance(address, str):
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.settimeout(PATIENCE_S)
            self.socket.connect(address)
        else:
            self.socket = socket.create_connection(address, PATIENCE_S)
        if greet:
            welcome = self.ask(hello())
            if welcome.key:
                transport = "local" if isinstance(address, str) else "tcp"
                welcome = self.ask(hello(proof=prove(secret, transport, welcome.key)))
            assert welcome.status == 0, welcome.data

    @classmethod
    def accepted(cls, listener: socket.socket) -> "RawConnection":
        """The server's end, for a mock."""
        connection = cls.__new__(cls)
        connection.socket = listener.accept()[0]
        connection.socket.settimeout(PATIENCE_S)
        return connection

    def __enter__(self) -> "RawConnection":
        return self

    def __exit__(self, *exception: object) -> None:
        self.socket.close()

    def _read(self, count: int) -> bytes | None:
        data = b""
        while len(data) < count:
            try:
                more = self.socket.recv(count - len(data))
            except ConnectionResetError:
                return None
            if not more:
                return None
            data += more
        return data

    def receive(self) -> Reply | None:
        """The next frame, or None once the server has closed the connection."""
        if (header := self._read(HEADER.size)) is None:
            return None
        total, kind, status, flags, id, key_bytes, _, _, _, *numbers = HEADER.unpack(header)
        if (body := self._read(total - HEADER.size)) is None:
            return None
        size, version, number = numbers
        key, data = body[:key_bytes], body[key_bytes:]
        return Reply(kind, status, flags, id, size, version, number, data, key)

    def ask(self, request: bytes) -> Reply:
        """The reply to one request, with its pieces joined."""
        self.socket.sendall(request)
        first = last = self.receive()
        data = b""
        while True:
            assert first and last, "the server closed the connection"
            data += last.data
            if not last.flags & MORE:
                return first._replace(data=data)
            last = self.receive()
