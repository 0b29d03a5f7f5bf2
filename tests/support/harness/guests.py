"""The lab's two guests as the hosts of a cluster."""

import json
import os
import shlex
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from . import lab
from .network import Host, Network
from .process import ROOT
from .server import rdma_address


class PeerProcess(subprocess.Popen):  # type: ignore[type-arg]
    """Stands for a process in the second guest: it has its output and status, and takes signals."""

    def __init__(self, peer: Host, command: Sequence[object], log: IO[bytes]) -> None:
        self._peer, self._pid_path = peer, shlex.quote(f"{log.name}.pid")
        script = f"echo $$ >{self._pid_path}; exec {shlex.join(map(str, command))}"
        words = [str(ROOT / "tests/support/lab/on-peer"), "sh", "-c", script]
        super().__init__(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def send_signal(self, sig: int) -> None:
        if self.poll() is None:
            script = f"read pid <{self._pid_path}; kill -{int(sig)} $pid"
            self._peer.run("sh", "-c", script, check=False)  # it may just have ended


class Peer(Host):
    """The second guest. It has a /scratch of its own, and a command's errors join its output."""

    def spawn(self, command: Sequence[object], log_path: Path) -> "subprocess.Popen[bytes]":
        with log_path.open("wb") as log:
            return PeerProcess(self, command, log)

    def run(self, *command: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        words = list(map(str, command))
        said = lab.on_peer(["sh", "-c", '"$@"; printf "\\n%d\\n" $?', "sh", *words]).finish()
        output, _, status = said.rpartition("\n")
        assert not check or status == "0", f"{shlex.join(words)}: {said}"
        return subprocess.CompletedProcess(words, int(status), output, "")

    def freeze(self, process: "subprocess.Popen[bytes]") -> None:
        process.send_signal(signal.SIGSTOP)


class Guests(Network):
    """Whatever is not put on `peer` is in this guest. Only the cable between them can fail.

    It cannot be unplugged: once a connection has ended while its interface was down, Linux 6.1's
    soft-RoCE makes no more connections on that device."""

    def __init__(self) -> None:
        lab.require()
        super().__init__(rdma_address())
        self.peer = Peer(os.environ["RKV_TEST_PEER_ADDR"])
        self._percents: dict[Host, float] = {}

    @property
    def hosts(self) -> list[Host]:
        return [self.here, self.peer]

    def close(self) -> None:
        for host in self._percents:
            host.run("tc", "qdisc", "delete", "dev", "eth0", "root")

    def _impose(self, losses: dict[tuple[Host, Host], float]) -> None:
        for host, other in ((self.peer, self.here), (self.here, self.peer)):
            percent = losses.get((host, other), 0)
            if percent != self._percents.get(host, 0):
                netem = f"netem limit 100000 loss {percent}%"
                host.run(*f"tc qdisc replace dev eth0 root {netem}".split())
                self._percents[host] = percent

    def lost_packets(self) -> int:
        show = "tc -s -j qdisc show dev eth0 root".split()
        return sum(json.loads(host.run(*show).stdout)[0]["drops"] for host in self._percents)
