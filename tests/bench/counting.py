"""Counts for each operation, which emulation does not change: instructions, and what is posted.

Callgrind starts slowly in a guest, so one server and one client take all the kinds of work in turn.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from model import MIB, BenchError, Setting, shared
from programs import BASELINES, Figures, Server, dialogue, kvserver

CALLGRIND = ["valgrind", "--tool=callgrind", "--quiet", "--dump-line=no", "--vgdb=no"]
# Whatever a clock sets off would count time and not work: polling, heartbeats, a worker's ticks,
# and the reports of use that a server asks for if it evicts.
STILL = {"poll_us": 0, "io_uring": "off", "heartbeat_ms": 3_600_000, "when_full": "refuse"}
NO_TICKS = ["--toggle-collect=on_tick", "--toggle-collect=tick_context", "--collect-atstart=yes"]
FEW, MANY = 10, 500


@dataclass(frozen=True)
class Work:
    kind: str  # as count_work takes it
    keys: int
    connections: int = 1

    def line(self, setting: Setting) -> str:
        calls = setting.size(512, 32) // (16 if self.kind == "batch" else 1)
        return f"{self.kind} {self.keys} {self.connections} {max(calls, self.connections)}"


@dataclass(frozen=True)
class Counts:
    """For each operation."""

    client: float = 0  # instructions
    server: float = 0
    round_trips: float = 0
    doorbells: float = 0
    bytes: float = 0


def few_keys(setting: Setting) -> int:
    return setting.size(2000 if setting.rdma_address and setting.software_rdma else 100_000, 100)


def many_connections(setting: Setting) -> int:
    return setting.size(MANY, 2 * FEW)


def last_totals(folder: Path, name: str, count: int) -> list[int]:
    """The instructions in the latest parts of a profile, which callgrind numbers from 1."""
    parts = sorted(folder.glob(f"{name}.*"), key=lambda part: int(part.suffix[1:]))[-count:]
    found = [re.search(r"^totals: (\d+)", part.read_text(), re.MULTILINE) for part in parts]
    totals = [int(each[1]) for each in found if each]
    if len(totals) != count or not all(totals):
        raise BenchError(f"callgrind counted nothing in the {name}")
    return totals


@contextmanager
def caller(
    server: Server, setting: Setting, *program: object
) -> Iterator[Callable[[Work], Figures]]:
    with dialogue("count_work", *program, server.url) as ask:

        def call(work: Work) -> Figures:
            posted: Figures = json.loads(ask(work.line(setting)))
            return posted

        yield call


def count_all(setting: Setting) -> dict[Work, Counts]:
    keys, folder, program = few_keys(setting), setting.folder, BASELINES / "count_work"
    server_under = [*CALLGRIND, *NO_TICKS, "--dump-before=rkv_stats_write"]
    server_under += [f"--callgrind-out-file={folder}/server"]
    client_under = [*CALLGRIND, "--toggle-collect=counted_call", "--dump-before=counted_all"]
    client_under += [f"--callgrind-out-file={folder}/client"]
    memory = 16 * MIB + 1920 * keys
    with (
        kvserver(setting.rdma_address, server_under, memory=memory, **STILL) as server,
        caller(server, setting, *client_under, program, "plain") as counted,
        caller(server, setting, program, "wire") as watched,
    ):

        def count(work: Work) -> Counts:
            wire, client = watched(work), 0.0
            if work.connections == 1:
                ops = counted(work)["ops"]
                client = last_totals(folder, "client", 1)[0] / ops
            # The parts end where count_work asks for stats, and the first holds only that request.
            request, whole = last_totals(folder, "server", 2)
            served = (whole - request) / wire["ops"] if wire["requests"] else 0
            return Counts(client, served, wire["round_trips"], wire["doorbells"], wire["bytes"])

        works = [Work("cold", keys), Work("put", keys)]
        if setting.rdma_address:
            works += [Work("warm", keys), Work("batch", keys)]
            works += [Work("put", keys, each) for each in (FEW, many_connections(setting))]
        server.load(keys)
        counts = {work: count(work) for work in works}
        server.load(10 * keys)
        return counts | {w: count(w) for w in (Work("cold", 10 * keys), Work("put", 10 * keys))}


def counts_of(work: Work, setting: Setting) -> Counts:
    """Over RDMA if the setting has an address, and else locally."""
    return shared(f"counts at {setting.rdma_address}", lambda: count_all(setting))[work]
