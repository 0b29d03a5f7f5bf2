"""Records histories of concurrent client processes, for checker/ to judge.

Each scenario runs for at least SECONDS, and until the server's counts show that what the scenario
is about has happened.
"""

import argparse
import itertools
import json
import random
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from harness import Client, Process, Server, ports, program, rdma_address

MIB = 1 << 20
WORKERS = (2, 8, 16)
CLIENTS_MIN = 6  # and one for each worker
ROUND_MS = 1000
ROUND_CALLS = 24000  # of all clients; Porcupine's memory grows with the square of a key's calls
ROUNDS_IN_VAIN_MAX = 60
BALLAST_VALUE_BYTES = 20000


@dataclass
class Scenario:
    name: str
    options: dict[str, object]
    features: str = "none"  # of history_client
    churn_bytes: int = 0
    ballast_bytes: int = 0  # written first, and checked last
    fault: str = ""  # what happens to the server in each round: "pause" or "kill"
    must_count: list[str] = field(default_factory=list)  # the server's stats
    must_see: list[str] = field(default_factory=list)  # outcomes in the history


REFUSE: dict[str, object] = {"when_full": "refuse"}
DURABLE: dict[str, object] = {"durability": "sync", "memory": "4M", "log_size": "16M"}

# The checker lets keys vanish only in histories whose names begin with "evicting".
SCENARIOS = [
    Scenario("plain", REFUSE, "long,flush", must_count=["requests_flush"], must_see=["unmet"]),
    Scenario("expiring", REFUSE, "long,ttl", must_count=["expirations"]),
    Scenario("pausing", REFUSE, fault="pause", must_see=["unknown"]),
    Scenario("moving", {**REFUSE, "memory": "6M"}, "long", 3 * MIB, must_count=["moves"]),
    Scenario("evicting", {"memory": "4M"}, "long", 8 * MIB, must_count=["evictions"]),
    Scenario(
        "spilling", DURABLE, "long", 4 * MIB, 40 * MIB, must_count=["evictions", "disk_loads"]
    ),
    Scenario(
        "spilling-expiring",
        DURABLE,
        "long,ttl,flush",
        4 * MIB,
        must_count=["evictions", "disk_loads", "expirations", "requests_flush"],
    ),
    Scenario(
        "spilling-async",
        {**DURABLE, "durability": "async"},
        "long,ttl,flush",
        4 * MIB,
        must_count=["evictions", "disk_loads", "expirations", "requests_flush"],
    ),
    Scenario("crashing", DURABLE, "long,flush", 4 * MIB, fault="kill", must_see=["unknown"]),
]


def now_ns() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def disturb(server: Server, fault: str, chance: random.Random) -> str:
    """Returns what the history must know of it."""
    time.sleep(chance.uniform(0.1, 0.4) * ROUND_MS / 1000)
    if fault == "pause":
        server.freeze()
        time.sleep(0.45)
        server.thaw()
        return ""
    server.kill()
    killed = now_ns()
    server.start()
    return json.dumps({"op": "restart", "call": killed, "return": now_ns()}) + "\n"


def play_round(
    scenario: Scenario, server: Server, transports: list[str], seed: int, number: int, work: Path
) -> str:
    timeout_ms = 250 if scenario.fault == "pause" else 60000
    count = max(CLIENTS_MIN, server.stat("threads"))
    parts = [work / f"client{client}" for client in range(count)]
    with ExitStack() as stack:
        clients = []
        for client, part in enumerate(parts):
            url = server.url(transports[client % len(transports)])
            numbers = (client, seed, number, ROUND_MS, ROUND_CALLS // count, timeout_ms)
            process = Process([program("history_client"), url, part, *numbers, scenario.features])
            stack.callback(process.close)
            clients.append(process)
        for process in clients:
            line = process.read_line()
            assert line == "ready", line
        for process in clients:
            process.write_line("")
        chance = random.Random(seed + number)
        history = disturb(server, scenario.fault, chance) if scenario.fault else ""
        for process in clients:
            process.write_line("")
        for process in clients:
            process.finish()
    texts = [part.read_text() for part in parts]
    served = all('"ok"' in text for text in texts)
    assert served or scenario.fault == "pause", "a client was never served"
    return history + "".join(texts)


def play(
    scenario: Scenario, workers: int, out: Path, seconds: float, seed: int, transports: list[str]
) -> None:
    options: dict[str, object] = {**scenario.options, "threads": workers}
    title = f"{scenario.name} with {workers} workers over {'+'.join(transports)}"
    if "rdma" in transports:
        options.update(bind=rdma_address(), insecure=True)
    with ExitStack() as stack:
        scratch = "/scratch" if Path("/run/lab").is_dir() else None
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
        server = Server(work, (), **options).start()
        stack.callback(server.stop)
        keeper, churner = Client(server.url("local")), Client(server.url("local"))
        stack.callback(keeper.close)
        stack.callback(churner.close)
        ballast = scenario.ballast_bytes // BALLAST_VALUE_BYTES
        keeper.fill("ballast", ballast, BALLAST_VALUE_BYTES, batch=16)
        before = server.stats()
        if scenario.churn_bytes:
            churner.churn(scenario.churn_bytes)

        unseen = {*scenario.must_count, *scenario.must_see}
        end = time.monotonic() + seconds
        rounds = 0
        while unseen or rounds == 0 or time.monotonic() < end:
            assert not unseen or rounds < ROUNDS_IN_VAIN_MAX, f"{title} shows no {unseen}"
            history = play_round(scenario, server, transports, seed, rounds, work)
            (out / f"{scenario.name}-{workers}-workers-{rounds}.jsonl").write_text(history)
            after = server.stats()
            unseen -= {name for name in scenario.must_count if after[name] != before[name]}
            unseen -= {status for status in scenario.must_see if f'"{status}"' in history}
            keeper.ping()  # after a kill, only a read would be retried
            for kind in "cr":
                keeper.erase(f"{kind}{rounds}:", 80)
            rounds += 1

        if scenario.churn_bytes:
            churner.rest()
        assert keeper.hits("ballast", ballast, BALLAST_VALUE_BYTES, batch=16) == ballast
        counts = "".join(f", {after[name]} {name}" for name in scenario.must_count)
        print(f"{title}: {rounds} rounds{counts}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", action="store_true", help="one count of workers a scenario")
    parser.add_argument("folder", type=Path)
    parser.add_argument("seconds", type=float)
    parser.add_argument("seed", type=int)
    parser.add_argument("transports", nargs="+")
    given = parser.parse_args()
    for scenario, in_turn in zip(SCENARIOS, itertools.cycle(WORKERS)):
        for workers in [in_turn] if given.sample else WORKERS:
            play(scenario, workers, given.folder, given.seconds, given.seed, given.transports)
            ports.release_ports()


if __name__ == "__main__":
    main()
