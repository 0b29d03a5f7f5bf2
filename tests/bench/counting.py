"""Counts for each operation, which emulation does not change: instructions, and what is posted."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from model import MIB, BenchError, Setting
from programs import BASELINES, Figures, figures, kvserver

CALLGRIND = ["valgrind", "--tool=callgrind", "--quiet", "--dump-line=no", "--vgdb=no"]
# Whatever a clock sets off would count time and not work: polling, heartbeats, a worker's ticks,
# and the reports of use that a server asks for if it evicts.
STILL = {"poll_us": 0, "io_uring": "off", "heartbeat_ms": 3_600_000, "when_full": "refuse"}
NO_TICKS = ["--toggle-collect=on_tick", "--toggle-collect=tick_desk", "--collect-atstart=yes"]


@dataclass(frozen=True)
class Work:
    kind: str  # as count_work takes it
    keys: int
    connections: int = 1

    def arguments(self, url: str, setting: Setting) -> list[object]:
        calls = setting.size(1024, 64) // (8 if self.kind == "batch" else 1)
        spin_us = 0 if self.kind == "put" else 200  # A spin on a reply would count time too.
        return [self.kind, url, self.keys, self.connections, spin_us, max(calls, self.connections)]

    def memory(self) -> int:
        return 16 * MIB + 192 * self.keys


def total(profile: Path) -> int:
    found = re.search(r"^totals: (\d+)", profile.read_text(), re.MULTILINE)
    if not found:
        raise BenchError(f"callgrind left no total in {profile.name}")
    return int(found[1])


def client_instructions(work: Work, setting: Setting) -> float:
    profile = setting.folder / "client.callgrind"
    counts = [*CALLGRIND, "--toggle-collect=counted_call", f"--callgrind-out-file={profile}"]
    with kvserver(setting.rdma_address, memory=work.memory(), **STILL) as server:
        server.load(work.keys)
        arguments = work.arguments(server.url, setting)
        ops = figures(*counts, BASELINES / "count_work", "plain", *arguments)["ops"]
    if not total(profile):
        raise BenchError("callgrind counted nothing in the client")
    return total(profile) / ops


def server_instructions(work: Work, setting: Setting) -> float:
    """Of all its threads, between the two requests for stats that count_work makes."""
    with tempfile.TemporaryDirectory(dir=setting.folder) as folder:
        cut = ["--dump-before=rkv_service_stats", f"--callgrind-out-file={folder}/part"]
        under = [*CALLGRIND, *NO_TICKS, *cut]
        with kvserver(setting.rdma_address, under, memory=work.memory(), **STILL) as server:
            server.load(work.keys)
            arguments = work.arguments(server.url, setting)
            ops = figures(BASELINES / "count_work", "plain", *arguments)["ops"]
        parts = sorted(Path(folder).glob("part.*"))
        if len(parts) != 2:
            raise BenchError(f"callgrind cut the server's counts {len(parts)} times, not twice")
        return total(parts[1]) / ops


def wire(work: Work, setting: Setting) -> Figures:
    with kvserver(setting.rdma_address, memory=work.memory(), **STILL) as server:
        server.load(work.keys)
        return figures(BASELINES / "count_work", "wire", *work.arguments(server.url, setting))
