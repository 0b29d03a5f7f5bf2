"""Real Redis servers to import from, and comparing what two servers hold."""

import select
import signal
import socket
import socketserver
import subprocess
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from talk import Talk

from harness import PATIENCE_S, Server, free_port, kvctl, program, wait_until

# Tests give TTLs that are much further apart, so a slow machine cannot blur two.
SLACK_MS = 200_000
PAGE = 2000

# By database and key: a string's bytes or a hash's dict, and the Unix time of its expiry or -1.
Contents = dict[tuple[int, bytes], tuple[Any, int]]


class Redis:
    """A running server, with a connection in `talk`. Keywords are its settings."""

    def __init__(self, folder: Path, binary: str, **settings: object) -> None:
        folder.mkdir(parents=True)
        self.folder, self.port = folder, free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.command = [binary, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        for name, value in settings.items():
            self.command += ["--" + name.replace("_", "-"), *str(value).split()]
        self.start()

    def start(self) -> None:
        log = self.folder / "redis.log"
        log.write_text("")
        self.process = subprocess.Popen([*self.command, "--logfile", log], cwd=self.folder)
        try:
            wait_until(
                lambda: "eady to accept" in log.read_text() or self.process.poll() is not None,
                "Redis is ready",
            )
            assert self.process.poll() is None, log.read_text()
            self.talk = Talk(self.port)
        except BaseException:
            self.process.kill()
            raise

    def kill(self) -> None:
        self.talk.__exit__()
        self.process.kill()
        self.process.wait()

    def save(self) -> Path:
        assert self.talk("save") == "OK"
        return self.folder / "dump.rdb"


class Relay(socketserver.ThreadingTCPServer):
    """In front of a server, it holds a request that has `word` in it until it is `released`."""

    def __init__(self, server_port: int, word: bytes) -> None:
        self.port, self.server_port, self.word = free_port(), server_port, word
        self.holding, self.released = threading.Event(), threading.Event()
        super().__init__(("127.0.0.1", self.port), socketserver.BaseRequestHandler)
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()

    def server_close(self) -> None:
        self.released.set()
        self.shutdown()
        super().server_close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server_port)) as server:
            while True:
                giver = select.select([request, server], [], [])[0][0]
                if not (data := giver.recv(1 << 16)):
                    return
                if giver is request and self.word in data:
                    self.holding.set()
                    self.released.wait(PATIENCE_S)
                (server if giver is request else request).sendall(data)


class Target:
    """A server to import into, with a connection to its Redis port in `talk`."""

    def __init__(self, server: Server, resp_port: int) -> None:
        self.server, self.resp_port = server, resp_port
        self.url = server.url("local")
        self.talk = Talk(resp_port)
        self.said = ""

    def close(self) -> None:
        self.talk.__exit__()

    def restart(self) -> None:
        self.close()
        self.server.kill()
        self.server.start()
        self.talk = Talk(self.resp_port)

    def kvctl(self, *words: object, stdin: bytes = b"") -> "subprocess.CompletedProcess[bytes]":
        done = kvctl(self.url, *words, stdin=stdin)
        self.said = done.stderr.decode()
        return done

    def imports(self, *words: object, stdin: bytes = b"") -> dict[str, int]:
        """The counts that it prints."""
        done = self.kvctl("import", *words, stdin=stdin)
        assert done.returncode == 0, self.said
        return {name: int(n) for name, n in map(str.split, done.stdout.decode().splitlines())}

    def refuses(self, *words: object, stdin: bytes = b"") -> str:
        """Its standard error."""
        done = self.kvctl("import", *words, stdin=stdin)
        assert (done.returncode, done.stdout) == (2, b""), self.said
        return self.said


class Follower:
    """`kvctl import --follow`, as it runs."""

    def __init__(self, folder: Path, url: str, *words: object) -> None:
        self.log_path = folder / "follower.log"
        command = [program("kvctl"), "-s", url, "import", "--follow", *map(str, words)]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    @property
    def log(self) -> str:
        return self.log_path.read_text()

    def wait_for(self, text: str, times: int = 1, timeout_s: float = PATIENCE_S) -> None:
        def said_or_ended() -> bool:
            return self.process.poll() is not None or self.log.count(text) >= times

        wait_until(said_or_ended, f"it says '{text}'", timeout_s)
        assert self.log.count(text) >= times, self.log

    def wait(self) -> int:
        return self.process.wait(PATIENCE_S)

    def stop(self) -> int:
        self.process.send_signal(signal.SIGINT)
        return self.wait()

    def switch(self) -> None:
        assert self.stop() == 0, self.log
        assert "it is safe to switch" in self.log

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def pages_of_keys(talk: Talk) -> Iterator[list[bytes]]:
    cursor = None
    while cursor != b"0":
        cursor, keys = talk("scan", cursor or 0, "count", PAGE)
        yield keys


def paired(reply: Any) -> Any:
    return dict(zip(reply[::2], reply[1::2], strict=True)) if isinstance(reply, list) else reply


def contents(talk: Talk, databases: Iterable[int] = (0,)) -> Contents:
    """Of strings and hashes; any other key has its type as its value."""
    found: Contents = {}
    for database in databases:
        assert talk("select", database) == "OK"
        for keys in pages_of_keys(talk):
            kinds = talk.pipeline([("type", key) for key in keys])
            readers = [{"string": "get", "hash": "hgetall"}.get(kind, "type") for kind in kinds]
            values = talk.pipeline(list(zip(readers, keys, strict=True)))
            expiries = talk.pipeline([("pexpiretime", key) for key in keys])
            for key, value, expiry in zip(keys, values, expiries, strict=True):
                if expiry != -2:
                    found[database, key] = (paired(value), expiry)
    assert talk("select", 0) == "OK"
    return found


def differences(ours: Contents, theirs: Contents) -> list[str]:
    def agree(key: tuple[int, bytes]) -> bool:
        if key not in ours or key not in theirs:
            return False
        return ours[key][0] == theirs[key][0] and abs(ours[key][1] - theirs[key][1]) <= SLACK_MS

    wrong = [key for key in ours.keys() | theirs.keys() if not agree(key)]
    return [f"{key!r:.80}: {ours.get(key)!r:.80}, not {theirs.get(key)!r:.80}" for key in wrong[:9]]
