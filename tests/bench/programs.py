"""Starts the servers and load programs, and stops them again."""

import json
import os
import re
import secrets
import shlex
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from model import VALUE_BYTES, BenchError, Host, Setting

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("RKV_BENCH_BIN", ROOT / "build/bin"))
BASELINES = ROOT / "build/tests"
DEADLINE_S = 300
REMOTE_LIFE_S = 1800  # of a server on another host, should this one fail to stop it
HERE = Host()

Figures = dict[str, float]


def run(*command: object, given: str = "") -> str:
    """`given` is its standard input."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, input=given.encode(), capture_output=True, timeout=DEADLINE_S, check=False
        )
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
def daemon(ready: str, *command: object, host: Host = HERE) -> Iterator[int]:
    """Yields the process's id once its output holds `ready`."""
    words = [str(word) for word in command]
    name = Path(words[0]).name
    if host.shell:
        line = f"echo process $$ begins; exec timeout {REMOTE_LIFE_S} {shlex.join(words)} 2>&1"
        words = [*host.shell, line]
    with tempfile.TemporaryFile("ab+") as log:

        def said() -> str:
            return os.pread(log.fileno(), 1 << 20, 0).decode("latin-1")

        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + DEADLINE_S
            while ready not in said() or (host.shell and " begins" not in said()):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchError(f"{name} did not start: {said()[-500:]}")
                time.sleep(0.01 if "RKV_LAB" in os.environ else 0.001)
            yield process.pid
        finally:
            try:
                far = re.search(r"process (\d+) begins", said()) if host.shell else None
                if far and process.poll() is None:
                    run(*host.shell, f"kill {far[1]} || true")
                else:
                    process.terminate()
                    process.send_signal(signal.SIGCONT)
                process.wait(DEADLINE_S)
            finally:
                process.kill()


@contextmanager
def dialogue(name: str, *command: object, mark: str = "") -> Iterator[Callable[[str], str]]:
    """Yields a function that gives the program a line, and returns its next that has `mark`."""
    words, pipe = [str(word) for word in command], subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=log, text=True) as process,
    ):

        def ask(question: str) -> str:
            assert process.stdin and process.stdout
            watchdog = threading.Timer(DEADLINE_S, process.kill)
            watchdog.start()
            try:
                if process.poll() is None:
                    print(question, file=process.stdin, flush=True)
                for line in process.stdout:
                    if line.startswith(mark):
                        return line.removeprefix(mark)
            finally:
                watchdog.cancel()
            status = process.wait()
            log.seek(0)
            raise BenchError(f"{name} exited with {status}: {log.read()[-500:]}")

        try:
            yield ask
        finally:
            process.kill()


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # what clock_getcpuclockid() gives on Linux


def status_bytes(pid: int, *fields: str) -> int:
    """The sum of those sizes in /proc/PID/status."""
    text = Path(f"/proc/{pid}/status").read_text()
    sizes = dict(re.findall(r"(\w+):\s*(\d+) kB", text))
    if not sizes:
        raise BenchError("the server has ended")
    return 1024 * sum(int(sizes[field]) for field in fields)


@dataclass(frozen=True)
class Server:
    pid: int
    url: str

    def ctl(self, *command: object, given: str = "") -> str:
        return run(BIN / "kvctl", "-s", self.url, *command, given=given)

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
def kvserver(
    where: str | Host = "", under: Sequence[object] = (), /, **options: object
) -> Iterator[Server]:
    """A server that is reached over RDMA if it is given an address, and else locally.

    `under` is a program that runs it."""
    host = where if isinstance(where, Host) else Host(where)
    with tempfile.TemporaryDirectory(prefix="rkv-bench-") as sockets:
        port = free_port()
        path = f"{sockets}/kv.sock"
        local = {} if host.shell else {"socket": path}
        options = {"durability": "none", "threads": 1, "port": port} | local | options
        url = f"local://{path}"
        if host.address:
            options |= {"bind": host.address, "insecure": True}
            name = f"[{host.address}]" if ":" in host.address else host.address
            url = f"rdma://{name}:{port}"
        with daemon("info: ready", *under, BIN / "kvserver", *flags(options), host=host) as pid:
            yield Server(pid, url)


@dataclass(frozen=True)
class Redis:
    pid: int
    endpoint: str  # a socket's path, or HOST:PORT
    password: str = ""

    def cli(self, *command: str) -> str:
        """Over a socket only."""
        return run("redis-cli", "-s", self.endpoint, *command)

    def info(self, name: str) -> int:
        found = re.search(rf"^{name}:(\d+)", self.cli("INFO"), re.MULTILINE)
        if not found:
            raise BenchError(f"INFO has no {name}")
        return int(found[1])

    def bench(
        self,
        command: str,
        keys: int,
        seconds: float = 0,
        clients: int = 1,
        pipeline: int = 1,
        value_bytes: int = VALUE_BYTES,
    ) -> Figures:
        arguments = [command, keys, value_bytes, pipeline, clients, round(seconds * 1000)]
        login = ["env", f"REDISCLI_AUTH={self.password}"] if self.password else []
        return figures(*login, BASELINES / "redis_load", self.endpoint, *arguments)


def valkey_program() -> str:
    program = os.environ.get("RKV_VALKEY")
    if not program:
        raise BenchError("it needs Valkey 9: install micromamba, or set $RKV_VALKEY to the server")
    return program


# Redis 7 writes "Ready to accept connections", or "now ready to accept connections at".
REDIS_READY = "eady to accept"


@contextmanager
def redis(setting: Setting, program: str = "redis-server", /, **options: object) -> Iterator[Redis]:
    """Reached over a Unix socket."""
    with tempfile.TemporaryDirectory(prefix="rkv-bench-") as sockets:
        path = f"{sockets}/redis.sock"
        options |= {"dir": setting.folder, "save": "", "port": 0}
        with daemon(REDIS_READY, program, "--unixsocket", path, *flags(options)) as pid:
            yield Redis(pid, path)


def valkey(setting: Setting, **options: object) -> AbstractContextManager[Redis]:
    return redis(setting, valkey_program(), **options)


@contextmanager
def redis_over_tcp(host: Host, program: str = "redis-server") -> Iterator[Redis]:
    """On loopback, unless the host is another: then it has a password."""
    address, port = host.address if host.shell else "127.0.0.1", free_port()
    password = secrets.token_hex(16) if host.shell else ""
    options = flags({"save": "", "bind": address, "port": port, "requirepass": password})
    with daemon(REDIS_READY, program, *options, host=host) as pid:
        yield Redis(pid, f"{address}:{port}", password)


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
