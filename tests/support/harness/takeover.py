"""Take-overs: by a real successor, by one that a test steers, and through a service manager."""

import contextlib
import copy
import itertools
import mmap
import os
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

from .process import PATIENCE_S, wait_until
from .server import Server

MESSAGE = struct.Struct("<4sIQ")
GREETING, GO, IMAGE, SERVING, FAILURE = range(1, 6)
FORMAT = 2  # of the image
IMAGE_HEADER = struct.Struct("<8sII4Q")
SECTION = struct.Struct("<40sQ")

_numbers = itertools.count()


def successor_of(server: Server, **changes: object) -> Server:
    """Yet to be started, with --take-over and these flags changed."""
    successor = copy.copy(server)
    successor.process = None
    successor.options = {**server.options, "take_over": True, **changes}
    successor.log_path = server.log_path.with_name(f"log-{next(_numbers)}")
    successor.log_path.touch()
    return successor


def take_over(server: Server, **changes: object) -> str:
    """`server` stands for the new process from then on. Returns the old one's log."""
    successor = successor_of(server, **changes).start()
    old, old_log = server.process, server.log_path
    server.process, server.log_path = successor.process, successor.log_path
    server.options.update(changes)
    assert old
    try:
        assert old.wait(PATIENCE_S) == 0, old_log.read_text()
    finally:
        old.kill()
    return old_log.read_text()


def await_resumption(server: Server, times: int = 1) -> None:
    def has_resumed() -> bool:
        assert server.process and server.process.poll() is None, server.log
        return server.log.count("serving again") >= times

    wait_until(has_resumed, "the old server goes on")


def message(kind: int, number: int = 0, text: bytes = b"") -> bytes:
    return MESSAGE.pack(b"RKVT", kind, number) + text


class MockSuccessor:
    """Goes through a take-over one step at a time."""

    def __init__(self, socket_path: object) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(PATIENCE_S)
        self.socket.connect(f"{socket_path}.take-over")
        self.fds: list[int] = []

    def __enter__(self) -> "MockSuccessor":
        return self

    def __exit__(self, *exception: object) -> None:
        for fd in self.fds:
            os.close(fd)
        self.socket.close()

    def receive(self) -> tuple[int, int, bytes]:
        data, fds, _, _ = socket.recv_fds(self.socket, 1 << 18, 253)
        self.fds += fds
        magic, kind, number = MESSAGE.unpack_from(data)
        assert magic == b"RKVT"
        return kind, number, data[MESSAGE.size :]

    def go(self, patience_ms: int = int(PATIENCE_S * 1000)) -> None:
        assert self.receive()[0] == GREETING
        self.socket.send(message(GO, patience_ms))

    def receive_image(self) -> None:
        while self.receive()[1] > len(self.fds):
            pass

    def claim(self) -> None:
        with mmap.mmap(self.fds[0], IMAGE_HEADER.size) as header:
            header[12] = 1

    def sections(self) -> dict[str, bytes]:
        data, at = os.pread(self.fds[0], 1 << 24, IMAGE_HEADER.size), 0
        found = {}
        while at < len(data):
            name, size = SECTION.unpack_from(data, at)
            at += SECTION.size + size
            found[name.rstrip(b"\0").decode()] = data[at - size : at]
        return found


class ServiceManager:
    """The file descriptor store of systemd, for one server. It gives them back in another order."""

    def __init__(self, folder: Path) -> None:
        self.path = str(folder / "notify")
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(self.path)
        self.store: dict[str, int] = {}
        self._caught_up = threading.Event()
        self._thread = threading.Thread(target=self._listen)
        self._thread.start()

    def _listen(self) -> None:
        while (received := socket.recv_fds(self.socket, 4096, 1))[0] != b"QUIT=1":
            state = dict(line.split("=") for line in received[0].decode().splitlines())
            if "FDSTORE" in state:
                assert state["FDNAME"] not in self.store
                self.store[state["FDNAME"]] = received[1][0]
            elif "FDSTOREREMOVE" in state:
                with contextlib.suppress(KeyError):
                    os.close(self.store.pop(state["FDNAME"]))
            elif "BARRIER" in state:
                self._caught_up.set()

    def catch_up(self) -> dict[str, int]:
        self._caught_up.clear()
        self.socket.sendto(b"BARRIER=1", self.path)
        assert self._caught_up.wait(PATIENCE_S)
        return self.store

    def manage(self, server: Server) -> Server:
        """Each start() of the server is this manager's from now on."""

        def spawn() -> subprocess.Popen[bytes]:
            stored = dict(reversed(self.catch_up().items()))
            # Descriptors can be put in their places only by the child, where none is in the way.
            script = (
                "import fcntl, os, sys\n"
                f"fds = {[*stored.values()]}\n"
                "fds = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 600) for fd in fds]\n"
                "os.closerange(3, 600)\n"
                "for place, fd in enumerate(fds, 3): os.dup2(fd, place)\n"
                "os.environ['LISTEN_PID'] = os.environ['SYSTEMD_EXEC_PID'] = str(os.getpid())\n"
                "os.execv(sys.argv[1], sys.argv[1:])\n"
            )
            settings = {"NOTIFY_SOCKET": self.path, "FDSTORE": "1024"}
            settings |= {"LISTEN_FDS": str(len(stored)), "LISTEN_FDNAMES": ":".join(stored)}
            with server.log_path.open("wb") as log:
                server.process = subprocess.Popen(
                    [sys.executable, "-c", script, *server.command()],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | settings,
                    pass_fds=[*stored.values()],
                )
            return server.process

        server._spawn = spawn  # type: ignore[assignment]
        return server

    def close(self) -> None:
        self.socket.sendto(b"QUIT=1", self.path)
        self._thread.join()
        for fd in self.store.values():
            os.close(fd)
        self.socket.close()
