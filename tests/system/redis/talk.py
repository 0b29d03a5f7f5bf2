"""A Redis client that hides nothing: each type of reply stays distinct."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from ssl import SSLContext
from typing import Any

from harness import PATIENCE_S


@dataclass(frozen=True)
class Error:
    text: str


@dataclass(frozen=True)
class Null:
    """RESP2 has two, and RESP3 a third."""

    spelling: str

    def __bool__(self) -> bool:
        return False


def encode(*words: object) -> bytes:
    parts = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"*%d\r\n" % len(parts) + b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in parts)


class Talk:
    """talk("get", "key") gives bytes, str for a status, int, list, dict, Null or Error."""

    def __init__(self, port: int, host: str = "127.0.0.1", tls: SSLContext | None = None) -> None:
        self.socket = socket.create_connection((host, port), PATIENCE_S)
        if tls:
            self.socket = tls.wrap_socket(
                self.socket, server_hostname=host, suppress_ragged_eofs=False
            )
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")

    def __enter__(self) -> "Talk":
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()
        self.socket.close()

    def __call__(self, *words: object) -> Any:
        return self.pipeline([words])[0]

    def send(self, data: bytes) -> None:
        self.socket.sendall(data)

    def pipeline(self, commands: Sequence[Sequence[object]]) -> list[Any]:
        self.send(b"".join(encode(*words) for words in commands))
        return [self.read() for _ in commands]

    def transaction(self, *commands: Sequence[object]) -> Any:
        return self.pipeline([("multi",), *commands, ("exec",)])[-1]

    def read(self) -> Any:
        line = self.file.readline()
        if not line.endswith(b"\r\n"):
            raise ConnectionError("the server closed the connection")
        kind, rest = line[:1], line[1:-2]
        if kind == b"_" or (kind in b"$*" and rest == b"-1"):
            return Null(kind.decode())
        if kind in b"+-":
            return rest.decode() if kind == b"+" else Error(rest.decode("latin-1"))
        if kind == b":":
            return int(rest)
        if kind in b"$=":
            data = self.file.read(int(rest) + 2)
            if len(data) < int(rest) + 2:
                raise ConnectionError("the server closed the connection within a value")
            assert data.endswith(b"\r\n")
            return data[:-2]
        if kind == b"%":
            return {self.read(): self.read() for _ in range(int(rest))}
        assert kind in b"*~", line
        return [self.read() for _ in range(int(rest))]

    def rest(self) -> bytes:
        """All that comes before the server closes the connection."""
        data = bytearray()
        try:
            while piece := self.file.read1():
                data += piece
        except ConnectionResetError:
            pass
        return bytes(data)

    def info(self, name: str) -> str:
        lines: list[str] = self("info").decode().splitlines()
        return next(line.partition(":")[2] for line in lines if line.startswith(name + ":"))
