"""A kvserver process."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from . import wire
from .ports import free_port
from .process import PATIENCE_S, freeze, program, run, wait_until


def rdma_address() -> str:
    assert "RKV_TEST_ADDR" in os.environ, "this test needs an RDMA device; ./dev test finds one"
    return os.environ["RKV_TEST_ADDR"]


class Server:
    """Keeps its socket, log and data in `folder`. Keyword options are flags: when_full="refuse".

    True gives a bare flag, and None leaves a flag to the server's default."""

    def __init__(self, folder: Path, prefix: Sequence[str] = (), **options: object) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.prefix = prefix
        self.executable = "kvserver"
        self.log_path = folder / "log"
        self.socket_path = folder / "sock"
        self.data_dir = folder / "data"
        self.options: dict[str, object] = {
            "bind": "127.0.0.1",
            "port": free_port(),
            "socket": self.socket_path,
            "memory": "32M",
            "threads": 2,
            "durability": "none",
            **options,
        }
        if self.options["durability"] != "none":
            self.options.setdefault("data_dir", self.data_dir)
        self.host = str(self.options["bind"] or "127.0.0.1").split(",")[0]
        self.port = int(str(self.options["port"]))
        self.process: subprocess.Popen[bytes] | None = None

    def command(self) -> list[str]:
        words = [*self.prefix, program(self.executable)]
        for name, value in self.options.items():
            if value is not None:
                words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
        return words

    def url(self, transport: str, host: str | None = None) -> str:
        if transport == "local":
            return f"local://{self.socket_path}"
        host = host or self.host
        return f"{transport}://{f'[{host}]' if ':' in host else host}:{self.port}"

    def raw(self, transport: str = "local", greet: bool = True) -> wire.RawConnection:
        path = self.options.get("secret_file")
        secret = Path(str(path)).read_bytes().splitlines()[0] if path else b""
        if transport == "local":
            return wire.RawConnection(str(self.socket_path), greet, secret)
        return wire.RawConnection((self.host, self.port), greet, secret)

    @property
    def pid(self) -> int:
        assert self.process, "the server is not running"
        return self.process.pid

    def _is_logging(self) -> bool:
        """Whether the thread that writes the log is awake, as it is from when a line is queued."""
        with contextlib.suppress(OSError):
            for path in Path(f"/proc/{self.pid}/task").glob("*/stat"):
                if any(state in path.read_text() for state in ("(log) R", "(log) D")):
                    return True
        return False

    @property
    def log(self) -> str:
        """Of the latest start."""
        if self.process:
            wait_until(lambda: not self._is_logging(), "the log is written")
        return self.log_path.read_text(errors="replace")

    def _spawn(self) -> subprocess.Popen[bytes]:
        assert not self.process, "the server is already running"
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                self.command(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self.process

    def _start(self) -> int | None:
        """None once it is ready, or the status with which it ended."""
        process = self._spawn()
        wait_until(
            lambda: "info: ready\n" in self.log or process.poll() is not None, "the server is ready"
        )
        if process.returncode is not None:
            self.process = None
        return process.returncode

    def start(self) -> "Server":
        status = self._start()
        assert status is None, f"the server ended with {status}:\n{self.log}"
        return self

    def fail_to_start(self, status: int = 1) -> str:
        """Requires that it ends by itself, with this status, and returns its log."""
        ended = self._start()
        assert ended == status, f"the server's status is {ended}, not {status}:\n{self.log}"
        return self.log

    def find_address_taken(self) -> str:
        """Like fail_to_start(), without the ten seconds that it would wait for the address."""
        self.executable = "kvserver_with_short_sleeps"
        return self.fail_to_start()

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        """Requires a clean exit, which a sanitizer's report prevents."""
        if not (process := self.process):
            return
        try:
            process.send_signal(signal.SIGCONT)
            process.send_signal(how)
            status = process.wait(PATIENCE_S)
        finally:
            process.kill()
            process.wait()
            self.process = None
        assert status == 0, f"the server ended with {status}:\n{self.log}"

    def kill(self) -> None:
        assert self.process and self.process.poll() is None, f"it had already ended:\n{self.log}"
        self.process.kill()
        self.process.wait()
        self.process = None

    def freeze(self) -> None:
        freeze(self.pid)

    def thaw(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def stats(self) -> dict[str, str]:
        """Asked over a connection of its own, which `connections` and `requests` include."""
        with self.raw() as connection:
            reply = connection.ask(wire.frame(wire.STATS))
        assert reply.status == 0, reply.data
        pairs = (line.partition(" ") for line in reply.data.decode().splitlines())
        return {name: value for name, _, value in pairs}

    def stat(self, name: str) -> int:
        return int(self.stats()[name])

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def memory_kib(self, field: str) -> int:
        """A line of /proc/PID/status, such as RssAnon or VmPin."""
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field + ":"))

    def queue_pairs(self) -> int:
        """As the kernel counts them."""
        listed = json.loads(run("rdma", "-j", "resource", "show", "qp").stdout)
        threads = os.listdir(f"/proc/{self.pid}/task")  # the owner is the thread that made it
        return sum(str(queue_pair.get("pid")) in threads for queue_pair in listed)

    def is_sanitized(self) -> bool:
        return "san.so" in Path(f"/proc/{self.pid}/maps").read_text()
