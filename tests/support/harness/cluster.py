"""Servers that are members of an etcd cluster."""

import json
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import wire
from .client import Client
from .etcd import Etcd
from .guests import Peer
from .network import Host
from .process import PATIENCE_S, program, wait_until
from .server import Server
from .tls import TLS_OPTIONS

# As `kvctl cluster status --json` gives them.
Report = dict[str, Any]


class Member(Server):
    def __init__(self, folder: Path, machine: Host, options: dict[str, object]) -> None:
        options = {"bind": machine.address, **options}
        super().__init__(folder, (), **options)
        machine.run("mkdir", "-p", folder)
        self.machine = machine
        self.address = f"{self.host}:{self.port}"
        self.starts = 0
        self.frozen = False
        self.earlier_logs = ""

    def __repr__(self) -> str:
        return self.address

    def _spawn(self) -> subprocess.Popen[bytes]:
        assert not self.process, "the server is already running"
        if self.starts:
            self.earlier_logs += self.log + "--- started again\n"
        self.starts += 1
        self.frozen = False
        self.process = self.machine.spawn(self.command(), self.log_path)
        return self.process

    def freeze(self) -> None:
        assert self.process, "the server is not running"
        self.frozen = True
        self.machine.freeze(self.process)

    def thaw(self) -> None:
        assert self.process, "the server is not running"
        self.process.send_signal(signal.SIGCONT)
        self.frozen = False

    def raw(self, transport: str = "local", greet: bool = True) -> wire.RawConnection:
        return super().raw("tcp" if isinstance(self.machine, Peer) else transport, greet)

    def wipe(self) -> None:
        """Gives it an empty disk."""
        assert not self.process, "the server is running"
        self.machine.run("rm", "-r", self.data_dir)

    def kvctl(self, *words: object, timeout_s: float) -> subprocess.CompletedProcess[str]:
        """On its own host, so that no partition is in the way."""
        tls = [f"--{k.replace('_', '-')}={v}" for k, v in self.options.items() if k in TLS_OPTIONS]
        url = self.url("tls" if tls else "tcp")
        flags = ["-s", url, *tls, "--timeout", f"{round(timeout_s * 1000)}ms"]
        secret = self.options.get("secret_file")
        env = ("env", f"RDMAKV_SECRET_FILE={secret}") if secret else ()
        return self.machine.run(*env, program("kvctl"), *flags, *words, check=False)


class Cluster:
    """Its members are on the hosts of `etcd`'s network. Keyword options are flags of each."""

    def __init__(self, folder: Path, etcd: Etcd, **options: object) -> None:
        self.folder, self.etcd, self.network = folder, etcd, etcd.network
        self.options = {"durability": "sync", "log_size": "16M", "threads": 1, **options}
        if self.network.here.address != "127.0.0.1" and "secret_file" not in options:
            self.options["insecure"] = True
        self.members: list[Member] = []
        self._asked: Member | None = None

    def add_member(self, start: bool = True, on: Host | None = None, **options: object) -> Member:
        """A new server, which is a spare until a command gives it a place."""
        options = {**self.etcd.options, **self.options, **options}
        folder = self.folder / f"member{len(self.members)}"
        member = Member(folder, on or self.network.add_host(), options)
        self.members.append(member)
        if start:
            member.start()
        return member

    def create(self, replicas: int = 0, lease_ms: int | None = None) -> "Cluster":
        """Of all the members so far."""
        addresses = [member.address for member in self.members]
        self.await_registered()
        lease = ("--lease-ms", lease_ms) if lease_ms else ()
        self.ctl("create", "--replicas", replicas, *lease, *addresses)
        self.settle()
        return self

    def await_registered(self) -> None:
        """Until etcd has a presence of each running member."""
        self.await_status(
            lambda status: all(entry_of(status, m).get("alive") for m in self.members if m.process),
            "the members have registered",
        )

    def stop(self) -> None:
        """Requires a clean exit of each member that was not killed."""
        running = [member for member in self.members if member.process]
        failures = []
        for member in running:
            try:
                member.stop()
            except (AssertionError, subprocess.TimeoutExpired) as failure:
                failures.append(str(failure)[-4000:])
        assert not failures, "\n".join(failures)

    def logs(self, tail: int = 4000) -> str:
        started = (member for member in self.members if member.starts)
        return "".join(f"--- {m}\n{(m.earlier_logs + m.log)[-tail:]}" for m in started)

    # Clients.

    def url(self, transport: str = "tcp", *members: Member) -> str:
        """Names these members, or all. For "local", rkv:// finds each one's socket."""
        addresses = ",".join(member.address for member in members or self.members)
        return f"{'rkv' if transport == 'local' else transport}://{addresses}"

    def connect(self, transport: str = "tcp", *members: Member, **options: Any) -> Client:
        """A client on the network's first host, for the caller to close."""
        options.setdefault("prefix", self.network.here.prefix)
        return Client(self.url(transport, *members), **options)

    # kvctl cluster.

    def try_ctl(
        self, *words: object, via: Member | None = None, timeout_s: float = PATIENCE_S / 2
    ) -> subprocess.CompletedProcess[str]:
        """Through `via`, or a member that runs: the same as last time, unless that one failed."""
        awake = [member for member in self.members if member.process and not member.frozen]
        awake = awake or self.members
        member = via or (self._asked if self._asked in awake else None) or awake[0]
        done = member.kvctl("cluster", *words, timeout_s=timeout_s)
        if not via:
            self._asked = awake[(awake.index(member) + bool(done.returncode)) % len(awake)]
        return done

    def ctl(self, *words: object, via: Member | None = None) -> str:
        done = self.try_ctl(*words, via=via)
        assert done.returncode == 0, f"kvctl cluster {words}: {done.stdout}{done.stderr}"
        return done.stdout

    def try_status(self, via: Member | None = None, timeout_s: float = 5) -> Report | None:
        done = self.try_ctl("status", "--json", via=via, timeout_s=timeout_s)
        return dict(json.loads(done.stdout)) if done.stdout.startswith("{") else None

    def await_status(self, holds: Callable[[Report], object], what: str) -> Report:
        seen: list[Report] = []

        def look() -> bool:
            for member in self.members:
                ended = (process := member.process) and process.poll() is not None
                assert not ended or not member.process, f"{member} ended:\n{member.log[-4000:]}"
            if status := self.try_status():
                seen[:] = [status]
            return bool(status and holds(status))

        try:
            wait_until(look, what)
        except AssertionError as failure:
            raise AssertionError(f"{failure}; the last status was {json.dumps(seen)}") from None
        return seen[0]

    def status(self) -> Report:
        return self.await_status(lambda _: True, "a member tells the cluster's status")

    def settle(self) -> Report:
        """Until it has settled, with every member that has a place and is awake in sync, and with
        no other one as a primary."""

        def is_whole(status: Report) -> bool:
            for entry in (entry for shard in status["shards"] for entry in shard["members"]):
                member = self.member(entry["address"])
                if member.process and not member.frozen:
                    steady = entry["state"] in ("serving", "following")
                    if not (entry["alive"] and entry["in_sync"] and steady):
                        return False
                elif entry["role"] == "primary":
                    return False
            return bool(status["settled"])

        return self.await_status(is_whole, "the cluster has settled")

    # Who is what. A shard is named by its place in the status, from 0.

    def member(self, address: str) -> Member:
        return next(member for member in self.members if member.address == address)

    def replica_group(self, shard: int = 0, status: Report | None = None) -> list[Member]:
        """The primary, and then its replicas."""
        entries = (status or self.status())["shards"][shard]["members"]
        ordered = sorted(entries, key=lambda entry: bool(entry["role"] != "primary"))
        return [self.member(entry["address"]) for entry in ordered]

    def primary(self, shard: int = 0) -> Member:
        return self.replica_group(shard)[0]

    def await_entry(self, member: Member, **fields: object) -> Report:
        """Until the status shows it so: await_entry(replica, role="primary", state="serving")."""
        status = self.await_status(
            lambda status: fields.items() <= entry_of(status, member).items(),
            f"{member} has {fields}",
        )
        return entry_of(status, member)


def entry_of(status: Report, member: Member) -> Report:
    """Empty if the status does not name it."""
    entries = [entry for shard in status["shards"] for entry in shard["members"]] + status["spares"]
    return next((entry for entry in entries if entry["address"] == member.address), {})
