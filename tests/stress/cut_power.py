"""cut_power.py FOLDER CUTS SEED CHECKER [cluster]: the host's side of cutting a guest's power.

The host chooses every call and hears every outcome as it happens. Each boot first reads all keys.
The history of all boots together must be linearizable, which rules out a lost write, a deleted key
that returns, and a value that a reader saw and that then vanished. The guest holds one server, or
a whole cluster with its etcd.
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, TextIO

HERE = Path(__file__).resolve().parent
KEYS = [f"{'c' if number % 5 == 0 else 'r'}{number}" for number in range(300)]
HOT_KEYS = KEYS[:10]
WORKERS = (8, 16, 2)  # at each boot in turn
CALLS_IN_FLIGHT = 24
FILLING_CALLS_MAX = 20_000
HOUR_MS = 3_600_000
# TTLs differ by hours, so the error of a clock that is set anew at each boot cannot blur them.
CLOCK_SLACK = "5m"

Event = dict[str, Any]


class Guest:
    """One boot, and the calls that it has yet to answer."""

    def __init__(self, folder: Path, history: TextIO, command: list[str]) -> None:
        self.history = history
        self.pid_path = folder / "pid"
        self.pending: dict[int, Event] = {}
        self.sent = 0
        self.acknowledged = 0
        self.versions: dict[str, int] = {}
        options = ["--disk", str(folder / "disk"), "--pidfile", str(self.pid_path), "--stdin"]
        options += ["--memory", "2G", "--timeout", "600"]
        with (folder / "log").open("a") as log:
            self.lab = subprocess.Popen(
                [HERE.parent / "support/lab/vm", *options, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        assert self.lab.stdin and self.lab.stdout
        self.input, self.output = self.lab.stdin, self.lab.stdout

    def await_ready(self) -> None:
        assert self.output.readline() == "ready\n", "the check failed, or the server did not start"

    def send(self, call: Event) -> None:
        """Waits for room first."""
        while len(self.pending) >= CALLS_IN_FLIGHT:
            assert self.hear(), "the guest ended by itself"
        self.sent += 1
        call = {"if": "always", "value": 0, "version": 0, "ttl_ms": 0, **call}
        self.pending[self.sent] = {**call, "call": time.monotonic_ns()}
        words = (call[name] for name in ("op", "key", "if", "value", "version", "ttl_ms"))
        print(self.sent, *words, file=self.input, flush=True)

    def hear(self) -> bool:
        """Takes one outcome, unless the output is at its end."""
        line = self.output.readline()
        if not line.endswith("\n"):
            return False
        outcome = json.loads(line)
        event: Event = {
            **self.pending.pop(outcome.pop("id")),
            **outcome,
            "return": time.monotonic_ns(),
        }
        self.note(event)
        # A read that is refused would hide what became of its key.
        assert event["op"] != "get" or event["status"] != "refused", event
        self.acknowledged += event["op"] != "get" and event["status"] == "ok"
        self.versions[event["key"]] = event["got_version"]
        return True

    def note(self, event: Event) -> None:
        print(json.dumps(event), file=self.history)

    def read_everything(self) -> None:
        for key in KEYS:
            self.send({"op": "get", "key": key})
        while self.pending:
            assert self.hear(), "the guest ended by itself"

    def cut_power(self) -> int:
        """Returns how many writes were in flight."""
        os.kill(int(self.pid_path.read_text()), signal.SIGKILL)
        while self.hear():
            pass
        assert self.lab.wait() == 125
        writes = [event for event in self.pending.values() if event["op"] != "get"]
        for event in writes:
            self.note({**event, "status": "unknown"})
        # Nothing is asked until the next server is ready, so no call can tell this from then.
        now = time.monotonic_ns()
        self.note({"op": "restart", "call": now, "return": now})
        return len(writes)

    def shut_down(self) -> None:
        self.input.close()
        assert self.lab.wait() == 0, "the server did not end cleanly, or the last check failed"


def choose_call(chance: random.Random, versions: dict[str, int]) -> Event:
    # Reads of the hot keys often overlap writes that are not yet synced.
    key = chance.choice(HOT_KEYS if chance.random() < 0.5 else KEYS)
    ttl_ms = chance.choice([0, chance.randrange(24, 1000) * HOUR_MS])
    op = chance.choices(["get", "delete", "expire", "write"], [35, 10, 8, 47])[0]
    if op in ("get", "delete"):
        return {"op": op, "key": key}
    if op == "expire":
        return {"op": op, "key": key, "ttl_ms": ttl_ms}
    if key.startswith("c"):
        return {"op": "add", "key": key, "value": chance.randrange(1, 1000), "ttl_ms": ttl_ms}
    longest = chance.choices([200, 50_000, 400_000], [55, 38, 7])[0]
    value = chance.getrandbits(38) << 24 | chance.randrange(8, longest)  # see drivers/call.h
    call = {"op": "put", "key": key, "value": value, "ttl_ms": ttl_ms}
    if versions.get(key) and chance.random() < 0.2:
        call.update({"if": "version", "version": versions[key]})
    return call


def counted(folder: Path, count: str) -> bool:
    return bool(re.search(rf"^{count} [1-9]", (folder / "log").read_text(), re.M))


def fill_arena(guest: Guest, chance: random.Random, folder: Path) -> None:
    """One load may be too small to evict, or end before the guest next prints its counts."""
    for _ in range(FILLING_CALLS_MAX):
        if counted(folder, "evictions"):
            return
        guest.send(choose_call(chance, guest.versions))


def load(guest: Guest, chance: random.Random, flushes: bool) -> None:
    calls = chance.randrange(300, 1000)
    # Half of the flushes come just before the cut.
    flush_at = calls - chance.randrange(1, chance.choice([30, calls])) if flushes else None
    for number in range(calls):
        flush = {"op": "flush", "key": "-"}
        guest.send(flush if number == flush_at else choose_call(chance, guest.versions))


def main(folder: Path, cuts: int, seed: int, checker: str, cluster: bool) -> None:
    chance = random.Random(seed)
    history_path = folder / "history.jsonl"
    with history_path.open("w") as history:
        for boot in range(cuts + 1):
            command = [str(HERE / "power-cut-guest"), str(WORKERS[boot % len(WORKERS)]), str(boot)]
            if cluster:
                command = ["env", f"PYTHONPATH={HERE.parent / 'support'}", sys.executable]
                command += [str(HERE / "power_cut_cluster.py"), str(seed + boot)]
            guest = Guest(folder, history, command)
            try:
                guest.await_ready()
                guest.read_everything()
                if boot == 0 and not cluster:
                    fill_arena(guest, random.Random(f"fill {seed}"), folder)
                if boot == cuts:
                    guest.shut_down()
                else:
                    load(guest, chance, flushes=boot % 4 == 1)
                    unknown = guest.cut_power()
                    assert guest.acknowledged, "no write was acknowledged"
                    counts = f"{guest.acknowledged} writes acknowledged, {unknown} in flight"
                    print(f"cut {boot + 1} of {cuts}: {counts}", flush=True)
            except BaseException:
                print((folder / "log").read_text()[-4000:], file=sys.stderr)
                raise
            finally:
                guest.lab.terminate()
                guest.lab.wait()
            history.flush()
            subprocess.run([checker, "-slack", CLOCK_SLACK, history_path], check=True)
    if cluster:
        return
    # A quick run is too short to be sure of the rest.
    rest = ["moves", "expirations", "checkpoints", "collector_moved_bytes"] if cuts >= 10 else []
    for count in ["evictions", "migrations", *rest]:
        assert counted(folder, count), f"the server counted no {count}"


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], len(sys.argv) > 5)
