"""The hosts that a cluster runs on, and the faults of the network between them."""

import os
import subprocess
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

from .process import Process, freeze, run


@dataclass(frozen=True)
class Host:
    address: str
    prefix: tuple[str, ...] = ()  # runs a command there, under the same process id

    def spawn(self, command: Sequence[object], log_path: Path) -> "subprocess.Popen[bytes]":
        with log_path.open("wb") as log:
            words = [*self.prefix, *map(str, command)]
            return subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def run(self, *command: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        return run(*self.prefix, *command, check=check)

    def freeze(self, process: "subprocess.Popen[bytes]") -> None:
        freeze(process.pid)

    def dials(self) -> int:
        """How many connections the host has tried to open, by TCP and by RDMA."""
        files = "/proc/net/snmp /sys/class/infiniband/*/ports/*/cm_tx_msgs/req"
        lines = self.run("sh", "-c", f"cat {files} 2>/dev/null; true").stdout.splitlines()
        names, values = (line.split() for line in lines if line.startswith("Tcp:"))
        opens = int(values[names.index("ActiveOpens")])
        return opens + sum(int(line) for line in lines if line.isdigit())


class Network:
    """Every host is this one, at one address, and nothing can come between them.

    Each fault lasts for a `with` block. Faults may overlap, and may come from several threads."""

    def __init__(self, address: str = "127.0.0.1") -> None:
        self.here = Host(address)
        self._lock = Lock()
        self._losses: Counter[tuple[Host, Host, float]] = Counter()

    def add_host(self) -> Host:
        return self.here

    @property
    def hosts(self) -> list[Host]:
        return [self.here]

    def close(self) -> None:
        pass

    def _impose(self, losses: dict[tuple[Host, Host], float]) -> None:
        """Replaces the percentages of packets that are lost from one host to another."""
        raise NotImplementedError("hosts that share an address cannot be parted")

    def _plug(self, host: Host, state: str) -> None:
        raise NotImplementedError("these hosts cannot be unplugged")

    def lost_packets(self) -> int:
        """To partitions and lossy links, so far."""
        return 0

    @contextmanager
    def lossy(
        self, percent: float, these: Iterable[Host], those: Iterable[Host], one_way: bool = False
    ) -> Iterator[None]:
        """Loses packets from these to those, and back."""
        those = list(those)
        ways = Counter({(a, b, percent) for a in these for b in those if a != b})
        if not one_way:
            ways += Counter((b, a, percent) for a, b, _ in ways)

        def change(by: int) -> None:
            with self._lock:
                for way in ways:
                    self._losses[way] += by
                worst_last = sorted(+self._losses, key=lambda way: way[2])
                self._impose({(a, b): lost for a, b, lost in worst_last})

        change(1)
        try:
            yield
        finally:
            change(-1)

    @contextmanager
    def parted(
        self, these: Iterable[Host], those: Iterable[Host] | None = None, one_way: bool = False
    ) -> Iterator[None]:
        """From those, or from all others. Local clients are not cut off: they use no network."""
        these = list(these)
        others = [host for host in self.hosts if host not in these] if those is None else those
        with self.lossy(100, these, others, one_way):
            yield

    @contextmanager
    def unplugged(self, host: Host) -> Iterator[None]:
        """Unlike a partition, the host sees its link go down."""
        self._plug(host, "down")
        try:
            yield
        finally:
            self._plug(host, "up")


class Namespaces(Network):
    """Each host is a network namespace on a bridge, which has no link to this machine's network.

    A namespace lasts as long as a process that waits on a socket of ours, so none is left behind.
    Without root they are in a user namespace."""

    def __init__(self) -> None:
        super().__init__()
        self._keepers: list[Process] = []
        self._hosts: list[Host] = []
        self._user = () if os.geteuid() == 0 else ("--user", "--preserve-credentials")
        as_root = ("--map-root-user",) if self._user else ()
        self._switch = Host("", self._open("unshare", "--net", *as_root))
        self._switch.run("ip", "link", "add", "name", "switch", "up", "type", "bridge")
        self.here = self.add_host()

    def _open(self, *unshare: str) -> tuple[str, ...]:
        keeper = Process([*unshare, "sh", "-c", "echo ready; exec cat"])
        self._keepers.append(keeper)
        line = keeper.read_line()
        assert line == "ready", f"these tests need network namespaces: {line}"
        return ("nsenter", f"--target={keeper.pid}", "--net", *self._user)

    def add_host(self) -> Host:
        number = len(self._hosts) + 1
        host = Host(f"203.0.113.{number}", self._open(*self._switch.prefix, "unshare", "--net"))
        cable = f"type veth peer name eth0 netns {self._keepers[-1].pid}"
        self._switch.run(*f"ip link add name port{number} up master switch {cable}".split())
        setup = f"ip link set lo up; ip link set eth0 up; ip address add {host.address}/24 dev eth0"
        host.run("sh", "-ec", setup)
        self._hosts.append(host)
        return host

    @property
    def hosts(self) -> list[Host]:
        return self._hosts

    def close(self) -> None:
        while self._keepers:
            self._keepers.pop().close()

    def _impose(self, losses: dict[tuple[Host, Host], float]) -> None:
        rules = [
            f"ip saddr {a.address} ip daddr {b.address} "
            + (f"numgen random mod 10000 < {round(percent * 100)} " if percent < 100 else "")
            + "counter name lost drop"
            for (a, b), percent in losses.items()
        ]
        script = [
            "add table bridge faults",
            "add counter bridge faults lost",
            "add chain bridge faults wire { type filter hook forward priority 0; }",
            "flush chain bridge faults wire",
            *(f"add rule bridge faults wire {rule}" for rule in rules),
        ]
        self._switch.run("nft", "; ".join(script))

    @contextmanager
    def rationed(self, size: int, sender: Host, receiver: Host) -> Iterator[Callable[[], bool]]:
        """Lets this many bytes pass and loses the rest, which stalls a copy at a known point.
        Yields a function that tells whether they have passed."""
        way = f"ip saddr {sender.address} ip daddr {receiver.address}"
        script = [
            "add table bridge ration",
            "add chain bridge ration wire { type filter hook forward priority 0; }",
            f"add rule bridge ration wire {way} quota over {size} bytes counter drop",
        ]
        self._switch.run("nft", "; ".join(script))
        try:
            yield (
                lambda: "packets 0 "
                not in self._switch.run("nft", "list table bridge ration").stdout
            )
        finally:
            self._switch.run("nft", "delete table bridge ration")

    def _plug(self, host: Host, state: str) -> None:
        self._switch.run("ip", "link", "set", f"port{self._hosts.index(host) + 1}", state)

    def lost_packets(self) -> int:
        words = self._switch.run(*"nft list counter bridge faults lost".split()).stdout.split()
        return int(words[words.index("packets") + 1])
