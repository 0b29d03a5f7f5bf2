"""Clients that write down every call on a cluster, and Porcupine's verdict on what they wrote."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .cluster import Cluster
from .process import PATIENCE_S, ROOT, Process, program, run, wait_until

CHECKER = ROOT / "build/torture/checker"
WRITES = "long,ttl,lasting"
# Each member keeps a clock of its own, which it sets by a message from another.
CLOCK_SLACK_MS = 100


def now_ns() -> int:
    """The clock of the histories."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


@dataclass(frozen=True)
class Actor:
    """One client. With a short timeout it gives up during a failover; with a long one it waits."""

    transport: str
    timeout_ms: int
    features: str = WRITES  # of tests/stress/drivers/history_client.c
    calls_per_s: int = 200


class Round:
    """Clients at work on keys of their own."""

    def __init__(self, actors: Sequence[Actor], paths: Sequence[Path]) -> None:
        self._actors, self._paths = actors, paths
        self.processes: list[Process] = []

    def await_service(self) -> float:
        """Until each client has had a call served that it made from now on: a write, if it makes
        any. Returns how many seconds the last of them took."""
        since = now_ns()
        offsets = [path.stat().st_size for path in self._paths]

        def served_at(number: int) -> int | None:
            with self._paths[number].open("rb") as file:
                file.seek(offsets[number])
                text = file.read()
            whole = text[: text.rfind(b"\n") + 1]
            offsets[number] += len(whole)
            for event in (json.loads(line) for line in whole.splitlines() if line[:1] == b"{"):
                if "reads" in self._actors[number].features:
                    counts = event["status"] in ("ok", "miss")
                else:
                    counts = event["status"] == "ok" and event["op"] != "get"
                if counts and event["call"] > since:
                    return int(event["return"])
            self.processes[number].require_running()
            return None

        times = [
            wait_until(lambda n=number: served_at(n), f"{actor} is served")  # type: ignore[misc]
            for number, actor in enumerate(self._actors)
        ]
        return (max(at or 0 for at in times) - since) / 1e9


class Histories:
    """One for each round, in `folder`."""

    def __init__(self, cluster: Cluster, folder: Path, seed: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.cluster, self.folder, self.seed = cluster, folder, seed
        self.paths: list[Path] = []
        self._lease_ms = cluster.status()["lease_ms"]

    def _start(self, actor: Actor, path: Path, client: int, round_: int) -> Process:
        # Each names the members from another one on.
        members = self.cluster.members
        first = (client + round_) % len(members)
        url = self.cluster.url(actor.transport, *members[first:], *members[:first])
        numbers = (client, self.seed, round_, 1000, actor.calls_per_s, actor.timeout_ms)
        command = [program("history_client"), url, path, *numbers, actor.features + ",steady"]
        return Process([*self.cluster.network.here.prefix, *command])

    @contextmanager
    def _play(self, actors: Sequence[Actor], number: int) -> Iterator[Round]:
        parts = [self.cluster.folder / f"calls{client}" for client in range(len(actors))]
        playing = Round(actors, parts)
        with ExitStack() as stack:
            for client, (actor, part) in enumerate(zip(actors, parts, strict=True)):
                playing.processes.append(self._start(actor, part, client, number))
                stack.callback(playing.processes[-1].close)
            for process in playing.processes:
                line = process.read_line()
                assert line == "ready", line
            for process in playing.processes:
                process.write_line("")
            yield playing
            for process in playing.processes:
                process.finish()
        with self.paths[number].open("ab") as history:
            history.writelines(part.read_bytes() for part in parts)

    @contextmanager
    def round(self, actors: Sequence[Actor]) -> Iterator[Round]:
        """The clients work for as long as the block lasts, which must leave the cluster serving."""
        self.paths.append(self.folder / f"round{len(self.paths)}.jsonl")
        self.paths[-1].write_bytes(b"")
        with self._play(actors, len(self.paths) - 1) as playing:
            playing.await_service()
            yield playing

    def _sweep(self, number: int) -> None:
        with self._play([Actor("tcp", int(PATIENCE_S * 500), "sweep")], number):
            pass

    def _judge(self, paths: Sequence[Path]) -> None:
        assert CHECKER.exists(), f"{CHECKER} is not built; ./dev test builds it"
        run(CHECKER, f"-slack={CLOCK_SLACK_MS}ms", f"-lag={self._lease_ms}ms", *paths)

    def check_round(self) -> None:
        """Reads each key of the latest round, and requires that its history is linearizable."""
        self._sweep(len(self.paths) - 1)
        self._judge(self.paths[-1:])

    def check_all(self) -> Counter[str]:
        """The same for every round, so that no later fault has undone an acknowledged write.
        Returns how many calls had each outcome."""
        outcomes: Counter[str] = Counter()
        for number, path in enumerate(self.paths):
            self._sweep(number)
            self._judge([path])
            text = path.read_text()
            for status in ("ok", "miss", "unmet", "refused", "unknown"):
                outcomes[status] += text.count(f'"status":"{status}"')
        return outcomes
