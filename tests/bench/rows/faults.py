"""What clients of an etcd cluster feel when a server or etcd stops, or slots move."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from model import BenchError, Row, Samples, Setting, Target
from programs import BIN, DEADLINE_S, Figures, Server, flags, free_port, kvserver, run

from rows.cluster import durable, etcd, persist


class Cluster:
    """Shards of three servers, so that writes go on without one. All settings are the defaults."""

    def __init__(self, setting: Setting, stack: ExitStack, shards: int, keys: int) -> None:
        url, self.etcd_pid = stack.enter_context(etcd(setting.folder))
        self._options = {
            f"127.0.0.1:{port}": {"port": port, "etcd": url, **durable(setting.folder)}
            for port in (free_port() for _ in range(3 * shards))
        }
        self._lives = {address: stack.enter_context(ExitStack()) for address in self._options}
        self.members = {address: self._start(address) for address in self._options}
        self.url = f"rkv://{','.join(self.members)}"
        self.keys = setting.size(keys, 1000)
        persist("no cluster formed", *self.ctl("cluster", "create", "--replicas", 2, *self.members))
        run(BIN / "kvbench", "-s", self.url, *flags({"keys": self.keys, "ops": 0}))

    def _start(self, address: str) -> Server:
        return self._lives[address].enter_context(kvserver(**self._options[address]))

    def ctl(self, *words: object) -> tuple[object, ...]:
        return (BIN / "kvctl", "-s", self.url, *words)

    def restart(self, address: str) -> None:
        self._lives[address].close()
        self.members[address] = self._start(address)
        persist("the cluster did not heal", *self.ctl("cluster", "status", "--wait", "60s"))

    def primary(self) -> Server:
        return next(m for m in self.members.values() if m.stats()["cluster_role"] == "primary")

    def term(self) -> int:
        return max(int(member.stats()["cluster_term"]) for member in self.members.values())

    def under_load(self, seconds: float, event: Callable[[], object], **options: object) -> Figures:
        """Half reads and half writes, at a fixed rate, so that a latency counts the whole pause."""
        load: dict[str, object] = {
            "workload": "a",
            "value_size": 64,
            "keys": self.keys,
            "rate": 1000,
            "in_flight": 256,
            "no_load": True,
            "keep_going": True,
            "duration": f"{round(1000 * seconds)}ms",
            **options,
        }
        command = [str(BIN / "kvbench"), "-s", self.url, "--json", *flags(load)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
            try:
                time.sleep(0.5)
                event()
                if client.poll() is not None:
                    raise BenchError("the load ended before the event did")
                output = client.communicate(timeout=seconds + DEADLINE_S)[0]
            finally:
                client.kill()
        if not output:
            raise BenchError("kvbench did not run")
        result: Figures = json.loads(output)
        if result["mismatches"]:
            raise BenchError("a read gave a wrong value")
        return result


@contextmanager
def cluster(setting: Setting, shards: int = 1, keys: int = 100_000) -> Iterator[Cluster]:
    with ExitStack() as stack:
        yield Cluster(setting, stack, shards, keys)


def failover_gap(fault: signal.Signals, setting: Setting) -> Samples:
    def gap_s() -> float:
        with cluster(setting) as servers:
            primary, put = servers.primary(), servers.ctl("put", "key", "value")
            run(*put)
            died = time.monotonic()
            os.kill(primary.pid, fault)
            persist("writes did not resume", *put)
            return time.monotonic() - died

    return Samples([gap_s() for _ in range(setting.runs())])


def get_rate(servers: Cluster) -> float:
    """Of a new client in one second. There are too many keys to be read from disk in that time."""
    load = {"workload": "get", "keys": servers.keys, "no_load": True, "duration": "1s"}
    result: Figures = json.loads(run(BIN / "kvbench", "-s", servers.url, "--json", *flags(load)))
    if result["hit_ratio"] < 1:
        raise BenchError("a key was lost")
    return result["ops_per_s"]


def rate_after_failover(setting: Setting) -> Samples:
    samples = Samples([])
    for _ in range(setting.runs(3)):
        with cluster(setting, keys=1_000_000) as servers:
            get_rate(servers)  # while the loading's checkpoints end
            samples.baseline.append(get_rate(servers))
            os.kill(servers.primary().pid, signal.SIGKILL)
            persist("writes did not resume", *servers.ctl("put", "key", "value"))
            samples.ours.append(get_rate(servers))
    return samples


def etcd_outage(setting: Setting) -> Samples:
    outage_s = setting.size(60, 3)
    with cluster(setting) as servers:

        def stop_etcd() -> None:
            os.kill(servers.etcd_pid, signal.SIGSTOP)
            time.sleep(outage_s)
            os.kill(servers.etcd_pid, signal.SIGCONT)

        result = servers.under_load(outage_s + 5, stop_etcd, timeout="1s")
    seen = f"of {result['ops']:,.0f} calls; the slowest took {result['max_us'] / 1000:.0f} ms"
    return Samples([result["errors"]], observed=seen)


def longest_pause(setting: Setting, servers: Cluster, event: Callable[[], object]) -> Samples:
    results = [servers.under_load(setting.size(15, 10), event) for _ in range(setting.runs())]
    if any(result["errors"] for result in results):
        raise BenchError("a call failed")
    return Samples([result["max_us"] / 1000 for result in results])


def restart_pause(setting: Setting) -> Samples:
    with cluster(setting) as servers:

        def restart_all() -> None:
            for address in servers.members:
                servers.restart(address)

        return longest_pause(setting, servers, restart_all)


def move_pause(setting: Setting) -> Samples:
    with cluster(setting, 2) as servers:

        def move_and_return() -> None:
            for shard in (2, 1):
                run(*servers.ctl("cluster", "rebalance", "--slots", "0-4095", "--to", shard))

        return longest_pause(setting, servers, move_and_return)


def needless_failovers(setting: Setting) -> Samples:
    seconds, spinners = setting.size(1800, 5), 4 * len(os.sched_getaffinity(0))
    spin = f"import time\nend = time.monotonic() + {seconds}\nwhile time.monotonic() < end: pass"
    with cluster(setting) as servers, ExitStack() as stack:

        def overload() -> None:
            for _ in range(spinners):
                spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", spin]))
                stack.callback(spinner.kill)

        before = servers.term()
        result = servers.under_load(seconds, overload, rate=1_000_000, in_flight=50, clients=2)
        seen = f"beside {spinners} spinning processes; {result['errors']:.0f} calls failed"
        failovers = servers.term() - before
    return Samples([failovers], observed=seen)


NONE = Target("figure", "at most", 0)
ROWS = [
    Row(
        "cluster-failover",
        "From a primary's death to the next acknowledged write",
        "s",
        "",
        Target("figure", "under", 1),
        partial(failover_gap, signal.SIGKILL),
    ),
    Row(
        "cluster-failover-frozen",
        "From a primary's freezing to the next acknowledged write",
        "s",
        "",
        Target("figure", "under", 2),
        partial(failover_gap, signal.SIGSTOP),
    ),
    Row(
        "cluster-failover-gets",
        "GET rate in the first second after a failover",
        "ops/s",
        "before it",
        Target("ratio", "at least", 0.8),
        rate_after_failover,
    ),
    Row(
        "cluster-etcd-outage",
        "Failed calls while etcd is stopped for 60 s",
        "calls",
        "",
        NONE,
        etcd_outage,
    ),
    Row(
        "cluster-restart-pause",
        "Longest call in a rolling restart",
        "ms",
        "",
        Target("figure", "under", 100),
        restart_pause,
    ),
    Row(
        "cluster-move-pause",
        "Longest call while 4,096 slots move away and back",
        "ms",
        "",
        Target("figure", "under", 100),
        move_pause,
    ),
    Row(
        "cluster-overload",
        "Failovers in 30 minutes with every core overloaded",
        "failovers",
        "",
        NONE,
        needless_failovers,
    ),
]
