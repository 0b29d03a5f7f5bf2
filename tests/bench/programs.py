"""Starts the servers and load programs, and stops them again."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from model import VALUE_BYTES, BenchError, Setting

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / "build/bin"
BASELINES = ROOT / "build/tests"
DEADLINE_S = 300

Figures = dict[str, float]


def run(*command: object) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, timeout=DEADLINE_S, check=False)
    except subprocess.TimeoutExpired as error:
        raise BenchError(str(error)) from error
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip() or output
        raise BenchError(f"{Path(words[0]).name} exited with {done.returncode}: {cause[-500:]}")
    return output


def figures(*command: object) -> Figures:
    parsed: Figures = json.loads(run(*command))
    return parsed


def flags(options: dict[str, object]) -> list[str]:
    """Turns value_size=64 into --value-size 64, and no_load=True into --no-load."""
    words = []
    for name, value in options.items():
        words.append("--" + name.replace("_", "-"))
        if value is not True:
            words.append(str(value))
    return words


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def daemon(ready: str, *command: object) -> Iterator[int]:
    """Yields the process's id once its output holds `ready`."""
    with tempfile.TemporaryFile("ab+") as log:
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + DEADLINE_S
            while ready not in (said := os.pread(log.fileno(), 1 << 20, 0).decode("latin-1")):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchError(f"{Path(str(command[0])).name} did not start: {said[-500:]}")
                time.sleep(0.001)
            yield process.pid
        finally:
            process.terminate()
            process.send_signal(signal.SIGCONT)
            try:
                process.wait(DEADLINE_S)
            finally:
                process.kill()


@dataclass(frozen=True)
class Server:
    pid: int
    url: str

    def ctl(self, *command: object) -> str:
        return run(BIN / "kvctl", "-s", self.url, *command)

    def stats(self) -> dict[str, str]:
        return dict(line.partition(" ")[::2] for line in self.ctl("stats").splitlines())

    def bench(self, **options: object) -> Figures:
        """Fails if any operation did, or if any value was wrong."""
        return figures(BIN / "kvbench", "-s", self.url, "--json", *flags(options))

    def load(self, keys: int, **options: object) -> None:
        self.bench(keys=keys, ops=0, timeout="120s", **options)

    def gets(self, **options: object) -> Figures:
        """Reads loaded keys. A miss is cheaper than a hit, so none may pass."""
        result = self.bench(no_load=True, **options)
        if result["hit_ratio"] != 1:
            raise BenchError(f"GETs missed: the hit ratio was {result['hit_ratio']}")
        return result


@contextmanager
def kvserver(rdma_address: str = "", **options: object) -> Iterator[Server]:
    """A server that is reached over RDMA if there is an address, and else locally."""
    with tempfile.TemporaryDirectory(prefix="rkv-bench-") as sockets:
        port = free_port()
        path = f"{sockets}/kv.sock"
        options = {"durability": "none", "threads": 1, "port": port, "socket": path} | options
        url = f"local://{path}"
        if rdma_address:
            options |= {"bind": rdma_address, "insecure": True}
            host = f"[{rdma_address}]" if ":" in rdma_address else rdma_address
            url = f"rdma://{host}:{port}"
        with daemon("info: ready", BIN / "kvserver", *flags(options)) as pid:
            yield Server(pid, url)


@dataclass(frozen=True)
class Redis:
    endpoint: str  # a socket's path, or a port

    def cli(self, *command: str) -> str:
        return run("redis-cli", "-s" if "/" in self.endpoint else "-p", self.endpoint, *command)

    def bench(self, command: str, keys: int, seconds: float = 0, clients: int = 1) -> Figures:
        arguments = [command, keys, VALUE_BYTES, "uniform", clients, round(seconds * 1000)]
        return figures(BASELINES / "redis_load", self.endpoint, *arguments)


@contextmanager
def redis(setting: Setting, tcp: bool = False, **options: object) -> Iterator[Redis]:
    with tempfile.TemporaryDirectory(prefix="rkv-bench-") as sockets:
        port = free_port() if tcp else 0
        path = f"{sockets}/redis.sock"
        options |= {"dir": setting.folder, "save": "", "bind": "127.0.0.1", "port": port}
        # Redis 7 writes "Ready to accept connections", or "now ready to accept connections at".
        with daemon("eady to accept", "redis-server", "--unixsocket", path, *flags(options)):
            yield Redis(str(port) if tcp else path)


def watch(work: Callable[[], object], probe: Callable[[], float]) -> list[float]:
    """What `probe` gives, twenty times a second during `work` and once after it."""
    seen = []
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        while not working.done():
            seen.append(probe())
            time.sleep(0.05)
        working.result()
    return [*seen, probe()]
