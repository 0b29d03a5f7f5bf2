"""Programs under test, and waiting for them."""

import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("RKV_BUILD", ROOT / "build")).resolve()

# How long anything may take, in an emulated guest on a loaded machine, before it counts as hung.
PATIENCE_S = 120.0

T = TypeVar("T")


def program(name: str) -> str:
    """The path of a product or a test driver in the build under test."""
    for folder in ("bin", "tests"):
        if (path := BUILD / folder / name).exists():
            return str(path)
    raise FileNotFoundError(f"{name} is not built in {BUILD}; ./dev test builds it")


def promtool() -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rdmakv"
    path = shutil.which("promtool", path=f"{cache}:{os.environ['PATH']}")
    assert path, "this test needs promtool; ./dev test fetches it"
    return path


def wait_until(condition: Callable[[], T], what: str, timeout_s: float = PATIENCE_S) -> T:
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + timeout_s
    pause = 0.002
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s:.0f} s in vain until {what}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return result


def run(*command: object, check: bool = True) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert not check or done.returncode == 0, f"{shlex.join(words)}: {done.stdout}{done.stderr}"
    return done


def kvctl(url: str, *words: object, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    command = [program("kvctl"), "-s", url, *map(str, words)]
    return subprocess.run(
        command, input=stdin, capture_output=True, timeout=PATIENCE_S, check=False
    )


def freeze(pid: int) -> None:
    """Sends SIGSTOP, and returns once every thread has stopped."""
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED)


class Conversation:
    """Lines to and from a program, over a socket that is its input, output and standard error."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._unread = bytearray()

    def write_line(self, line: str) -> None:
        self._channel.sendall(line.encode() + b"\n")

    def read_line(self, timeout_s: float = PATIENCE_S) -> str | None:
        """None once the program has closed its end."""
        while (end := self._unread.find(b"\n")) < 0:
            readable = select.select([self._channel], [], [], timeout_s)[0]
            assert readable, f"a program printed no line for {timeout_s:.0f} s"
            try:
                data = self._channel.recv(1 << 18)
            except ConnectionResetError:
                data = b""
            if not data:
                return None
            self._unread += data
        line = self._unread[:end].decode(errors="replace")
        del self._unread[: end + 1]
        return line

    def close(self) -> None:
        self._channel.close()

    def finish(self) -> str:
        """Ends the program's input, and returns the rest of its output."""
        self._channel.shutdown(socket.SHUT_WR)
        rest = "\n".join(iter(self.read_line, None))
        self.close()
        return rest


class Process(Conversation):
    def __init__(self, command: Sequence[object]) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        with theirs:
            fd = theirs.fileno()
            self._child = subprocess.Popen(list(map(str, command)), stdin=fd, stdout=fd, stderr=fd)
        self.pid = self._child.pid

    def require_running(self) -> None:
        if self._child.poll() is not None:
            rest = "\n".join(iter(self.read_line, None))
            raise AssertionError(
                f"{self._child.args!r} ended with {self._child.returncode}:\n{rest}"
            )

    def close(self) -> None:
        """Kills the program."""
        self._child.kill()
        self._child.wait()
        super().close()

    def finish(self) -> str:
        """Also requires a clean exit, which a sanitizer's report prevents."""
        try:
            self._child.send_signal(signal.SIGCONT)
            self._channel.shutdown(socket.SHUT_WR)
            rest = "\n".join(iter(self.read_line, None))
            status = self._child.wait(PATIENCE_S)
        finally:
            self.close()
        assert status == 0, f"{self._child.args!r} ended with {status}:\n{rest}"
        return rest
