"""A process that holds one connection of the real library: drivers/puppet.c."""

import enum
from collections.abc import Callable, Sequence
from types import SimpleNamespace

from . import lab
from .process import PATIENCE_S, Conversation, Process, freeze, program, wait_until


class Status(enum.IntEnum):
    OK = 0
    NOT_FOUND = 1
    CONDITION_FAILED = 2
    UNCHANGED = 3
    INVALID = 4
    TOO_LARGE = 5
    BUFFER_TOO_SMALL = 6
    FULL = 7
    TIMEOUT = 8
    UNAVAILABLE = 9
    OUTCOME_UNKNOWN = 10
    UNSUPPORTED = 11
    NOT_A_NUMBER = 12
    BUSY = 13
    NO_RESOURCES = 14
    DENIED = 15
    PROTOCOL = 16
    IO = 17
    CORRUPT = 18
    FORKED = 19
    CANCELLED = 20
    WRONG_SHARD = 21
    WRONG_TYPE = 22


class Kind(enum.IntEnum):
    GET = 1
    EXISTS = 2
    PUT = 3
    DELETE = 4
    INCREMENT = 5
    EXPIRE = 6
    PIN = 7


class Flag(enum.IntFlag):
    IF_ABSENT = 1
    IF_PRESENT = 2
    IF_VERSION = 4
    IF_CHANGED = 8
    KEEP_TTL = 16
    RANGE = 32


# enum rkv_option_flag
NO_SPIN, NO_TOKEN_CACHE, LAZY_CONNECT = 1, 2, 4


class RkvError(Exception):
    """Any status but a success, a miss or an unmet condition. `answer` has what was done so far."""

    def __init__(self, status: Status, message: str, answer: SimpleNamespace) -> None:
        super().__init__(f"{status.name}: {message}")
        self.status, self.message, self.answer = status, message, answer


def failure(call: Callable[..., object], *arguments: object) -> Status | None:
    """The status with which a call of a Client fails."""
    try:
        call(*arguments)
    except RkvError as error:
        return error.status
    return None


def eventually(call: Callable[..., object], *arguments: object) -> object:
    """Its first result that is no error."""
    results = []
    wait_until(lambda: not failure(lambda: results.append(call(*arguments))), "a call succeeds")
    return results[0]


def _word(value: object) -> str:
    if isinstance(value, bytes):
        return "x" + value.hex()
    return str(int(value) if isinstance(value, int) else value)


def _bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


class Client:
    def __init__(
        self,
        url: str,
        *,
        timeout_ms: int = int(PATIENCE_S * 500),
        flags: int = 0,
        prefix: Sequence[str] = (),
        on_peer: bool = False,
        driver: str = "puppet",
    ) -> None:
        command = [*prefix, program(driver)]
        self._puppet: Conversation | None = lab.on_peer(command) if on_peer else Process(command)
        self.output: list[str] = []  # whatever it printed besides its answers
        try:
            self.ask("connect", url.encode(), timeout_ms, flags)
        except RkvError:
            self.close()
            raise

    def send(self, *words: object) -> None:
        """Starts a command of the puppet, whose answer receive() takes."""
        assert self._puppet
        self._puppet.write_line(" ".join(map(_word, words)))

    def _read_until(self, start: str) -> str:
        assert self._puppet
        while (line := self._puppet.read_line()) is not None:
            if line.startswith(start):
                return line
            self.output.append(line)
        self.kill()
        raise AssertionError("the client ended:\n" + "\n".join(self.output))

    def receive(self) -> SimpleNamespace:
        fields, _, ending = self._read_until("= ")[2:].partition("| ")
        number, _, message = ending.partition(" ")
        answer = SimpleNamespace(status=Status(int(number)))
        for name, value in (field.split("=") for field in fields.split()):
            setattr(answer, name, bytes.fromhex(value[1:]) if value[0] == "x" else int(value))
        if answer.status > Status.UNCHANGED:
            raise RkvError(answer.status, message, answer)
        return answer

    def ask(self, *words: object) -> SimpleNamespace:
        self.send(*words)
        return self.receive()

    def close(self) -> None:
        if puppet := self._puppet:
            self._puppet = None
            puppet.finish()

    def kill(self) -> None:
        """SIGKILL; a client in the second guest is only let go of."""
        if puppet := self._puppet:
            self._puppet = None
            puppet.close()

    @property
    def pid(self) -> int:
        assert isinstance(self._puppet, Process)
        return self._puppet.pid

    def freeze(self) -> None:
        """SIGSTOP, until it is closed or killed."""
        assert isinstance(self._puppet, Process)
        freeze(self._puppet.pid)

    # One key at a time.

    def op(
        self,
        kind: Kind,
        key: str | bytes,
        value: str | bytes = b"",
        *,
        flags: int = 0,
        version: int = 0,
        ttl_ms: int = 0,
        delta: int = 0,
        offset: int = 0,
        length: int = 0,
    ) -> SimpleNamespace:
        """The answer has the fields of struct rkv_result."""
        numbers = (version, ttl_ms, delta, offset, length)
        return self.ask("op", kind, flags, _bytes(key), _bytes(value), *numbers)

    def get(self, key: str | bytes) -> bytes | None:
        answer = self.op(Kind.GET, key)
        return bytes(answer.value) if answer.status == Status.OK else None

    def put(self, key: str | bytes, value: str | bytes, ttl_ms: int = 0) -> None:
        assert self.op(Kind.PUT, key, value, ttl_ms=ttl_ms).status == Status.OK

    def delete(self, key: str | bytes) -> bool:
        return bool(self.op(Kind.DELETE, key).status == Status.OK)

    def ping(self) -> None:
        self.ask("ping")

    def flush(self) -> None:
        self.ask("flush")

    def set_timeout(self, timeout_ms: int) -> None:
        self.ask("timeout", timeout_ms)

    def stats(self) -> SimpleNamespace:
        """The fields of struct rkv_client_stats, and the number of `warnings`."""
        stats = self.ask("stats")
        stats.transport, stats.reason = stats.transport.decode(), stats.reason.decode()
        return stats

    # Runs of keys, from f"{prefix}{first}" on. A value of `size` bytes follows from key and seed.

    def fill(
        self, prefix: str, count: int, size: int, *, seed: int = 0, first: int = 0, batch: int = 64
    ) -> None:
        assert self.ask("fill", prefix, first, count, size, seed, batch).done == count

    def hits(
        self, prefix: str, count: int, size: int, *, seed: int = 0, first: int = 0, batch: int = 64
    ) -> int:
        """How many are there. It fails if any has another value than fill() gives it."""
        answer = self.ask("check", prefix, first, count, size, seed, batch)
        assert answer.wrong == 0, f"{answer.wrong} values of {prefix}* are wrong"
        assert answer.done + answer.missing == count
        return int(answer.done)

    def erase(self, prefix: str, count: int, *, first: int = 0) -> int:
        """How many were there to delete."""
        return int(self.ask("erase", prefix, first, count, 0, 0, 64).done)

    def flood(self, prefix: str, count: int, size: int, *, seed: int = 0) -> None:
        """Returns once it is busy putting and getting these, all in one batch, until rest()."""
        self.send("flood", prefix, 0, count, size, seed, count)
        self._read_until("busy")

    def churn(self, size: int) -> None:
        """Keeps about this many bytes coming and going, in shifting value sizes, until rest()."""
        self.send("churn", size)
        self._read_until("busy")

    def count(self, key: str, *, batches: int = 1, pairs: int = 1, size: int = 0) -> None:
        """Returns once it is busy incrementing `key` from 0, until rest(). That many batches are
        in flight, each of that many increments; with a `size`, a put follows each increment."""
        self.send("count", key, batches, pairs, size)
        self._read_until("busy")

    def rest(self) -> int:
        """Ends a flood, churn or count, which must have seen no wrong value. How much it did."""
        answer = self.ask()
        assert answer.wrong == 0, f"{answer.wrong} values were wrong"
        return int(answer.done)
