"""What only the lab has: a second guest, devices to spare, and users to become."""

import os
import shlex
import socket
from collections.abc import Sequence
from pathlib import Path

from .process import PATIENCE_S, Conversation, run, wait_until

PEER_PORT = 7000  # of tests/support/lab/on-peer
DRIVER = os.environ.get("RKV_TEST_DRIVER", "rxe")
DEVICE, SECOND_DEVICE = (f"{DRIVER}{number}" for number in range(2))


def require() -> None:
    assert "RKV_TEST_PEER_CONTROL" in os.environ, "this test runs only under ./dev lab --pair"


def on_peer(command: Sequence[object]) -> Conversation:
    """Starts a program in the second guest."""
    require()

    def dial() -> socket.socket | None:
        try:
            address = (os.environ["RKV_TEST_PEER_CONTROL"], PEER_PORT)
            return socket.create_connection(address, PATIENCE_S)
        except OSError:
            return None  # it may still be booting

    channel = wait_until(dial, "the second guest answers")
    assert channel
    conversation = Conversation(channel)
    strict = [f"{name}={os.environ.get(name, '')}" for name in ("LD_PRELOAD", "RKV_STRICT")]
    conversation.write_line(f"{' '.join(strict)} exec {shlex.join(map(str, command))}")
    return conversation


def _shell(line: str, on_second_guest: bool) -> str:
    return (
        on_peer(["sh", "-ec", line]).finish() if on_second_guest else run("sh", "-ec", line).stdout
    )


def add_device(name: str, interface: str, on_peer: bool = False) -> None:
    require()
    line = f"rdma link add {name} type {DRIVER} netdev {interface}; chmod 666 /dev/infiniband/*"
    assert _shell(line, on_peer) == ""


def delete_device(name: str, on_peer: bool = False) -> None:
    """It returns once nobody has the device open."""
    assert _shell(f"rdma link delete {name}", on_peer) == ""


def rnr_events() -> int:
    """Messages that found no receive. On iWARP there is no count, since one ends its connection."""
    counters = Path("/sys/class/infiniband", DEVICE, "ports/1/hw_counters")
    names = ("rcvd_rnr_err", "send_rnr_err") if DRIVER == "rxe" else ()
    return sum(int((counters / name).read_text()) for name in names)


def shares_receives() -> bool:
    return "lqpn" in run("rdma", "resource", "show", "srq").stdout


def traffic() -> dict[tuple[str, str], int]:
    """The bytes so far on each of the two cables, each way."""
    return {
        (interface, way): int(
            Path(f"/sys/class/net/{interface}/statistics/{way}_bytes").read_text()
        )
        for interface in ("eth0", "eth2")
        for way in ("rx", "tx")
    }


def as_nobody(memlock_bytes: int) -> list[str]:
    """A command prefix: a user whom the memlock limit binds, but who can read any checkout."""
    require()
    return [
        *("prlimit", f"--memlock={memlock_bytes}"),
        *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
        *("--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
    ]
