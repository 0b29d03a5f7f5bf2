"""What an etcd cluster costs: the read lease, and a second copy."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from model import BenchError, Row, Samples, Setting, Target, alternate
from programs import BIN, Server, daemon, flags, free_port, kvserver, run

PATIENCE_S = 120


@contextmanager
def etcd(folder: Path) -> Iterator[tuple[str, int]]:
    """One member with its default settings. Yields its URL and its process's id."""
    url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    options: dict[str, object] = {
        "data_dir": tempfile.mkdtemp(dir=folder),
        "listen_client_urls": url,
        "advertise_client_urls": url,
        "listen_peer_urls": peer,
        "initial_advertise_peer_urls": peer,
        "initial_cluster": f"default={peer}",
    }
    with daemon("serving insecure client requests", "etcd", *flags(options)) as pid:
        yield url, pid


@dataclass(frozen=True)
class Shard:
    members: dict[str, Server]  # by address

    def primary(self) -> Server:
        status = json.loads(next(iter(self.members.values())).ctl("cluster", "status", "--json"))
        entries = status["shards"][0]["members"]
        return self.members[
            next(entry["address"] for entry in entries if entry["role"] == "primary")
        ]


def durable(folder: Path) -> dict[str, object]:
    return {"durability": "sync", "data_dir": Path(tempfile.mkdtemp(dir=folder), "data")}


def persist(what: str, *command: object) -> None:
    """Runs the command until it succeeds."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            run(*command)
        except BenchError as error:
            if time.monotonic() > deadline:
                raise BenchError(f"{what}: {error}") from error
            time.sleep(0.02)
        else:
            return


@contextmanager
def shard(setting: Setting, replicas: int, **options: object) -> Iterator[Shard]:
    """A cluster of one shard, with default settings."""
    with ExitStack() as stack:
        options["etcd"], _ = stack.enter_context(etcd(setting.folder))
        members = {}
        for _ in range(1 + replicas):
            own = durable(setting.folder) | ({} if setting.rdma_address else {"port": free_port()})
            server = stack.enter_context(kvserver(setting.rdma_address, **own, **options))
            address = f"127.0.0.1:{own['port']}" if "port" in own else server.url.split("//")[1]
            members[address] = server
        create = ("cluster", "create", "--replicas", replicas, *members)
        persist("no cluster formed", BIN / "kvctl", "-s", f"tcp://{next(iter(members))}", *create)
        yield Shard(members)


def leased_get(setting: Setting) -> Samples:
    """The mean, so that it includes the lease's renewals."""
    keys, duration_ms = setting.size((200_000, 2000), (20_000, 200))
    if setting.rdma_address:
        keys = 2000
    with (
        shard(setting, 1) as group,
        kvserver(setting.rdma_address, **durable(setting.folder)) as single,
    ):
        member = group.primary()
        for server in (member, single):
            server.load(keys)

        def mean_us(server: Server) -> float:
            return (
                1e6 / server.gets(keys=keys, warmup=keys, duration=f"{duration_ms}ms")["ops_per_s"]
            )

        return alternate(setting.runs(), lambda: mean_us(member), lambda: mean_us(single))


def replicated_put(value_size: int, in_flight: int, setting: Setting) -> Samples:
    keys, duration_ms = setting.size((200_000, 3000), (20_000, 300))
    keys = min(keys, (100 << 20) // value_size)
    with shard(setting, 1) as replicated, shard(setting, 0) as alone:
        ours, baseline = replicated.primary(), alone.primary()
        for server in (ours, baseline):
            server.load(keys)

        def rate(server: Server) -> float:
            # A checkpoint would take the disk from the other side.
            deadline = time.monotonic() + PATIENCE_S
            for each in (*replicated.members.values(), baseline):
                while int(each.stats()["checkpoint_lag_bytes"]) and time.monotonic() < deadline:
                    time.sleep(0.1)
            load = {
                "workload": "put",
                "keys": keys,
                "value_size": value_size,
                "in_flight": in_flight,
                "duration": f"{duration_ms}ms",
            }
            return server.bench(no_load=True, **load)["ops_per_s"]

        samples = alternate(setting.runs(), lambda: rate(ours), lambda: rate(baseline))
        if ours.stats()["cluster_copies"] != "2":
            raise BenchError("the replica fell out of sync")
        return samples


ROWS = [
    Row(
        "cluster-get",
        "Local GET under a read lease, one shard, mean",
        "µs",
        "a single server",
        Target("ratio", "at most", 1.1),
        leased_get,
    ),
    Row(
        "cluster-get-rdma",
        "RDMA GET under a read lease, one shard, mean",
        "µs",
        "a single server",
        Target("ratio", "at most", 1.1),
        leased_get,
        "rdma",
    ),
    Row(
        "cluster-put",
        "Synced PUTs with one replica on the same host, 50 in flight",
        "ops/s",
        "no replica",
        Target("ratio", "at least", 0.45),
        partial(replicated_put, 64, 50),
    ),
    Row(
        "cluster-put-1m",
        "Synced PUTs of 1 MiB with one replica on the same host, 16 in flight",
        "ops/s",
        "no replica",
        Target("ratio", "at least", 0.45),
        partial(replicated_put, 1 << 20, 16),
    ),
]
