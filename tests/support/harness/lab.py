"""What only the lab has: a second guest, devices to spare, and users to become."""

import os
import shlex
import socket
from collections.abc import Sequence
from pathlib import Path

from .process import PATIENCE_S, Conversation, run, wait_until

PEER_PORT = 7000  # of tests/support/lab/on-peer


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
    conversation.write_line("exec " + shlex.join(map(str, command)))
    return conversation


def add_device(name: str, interface: str) -> None:
    require()
    run("rdma", "link", "add", name, "type", "rxe", "netdev", interface)
    for node in Path("/dev/infiniband").iterdir():
        node.chmod(0o666)


def device_counter(name: str) -> int:
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters", name).read_text())


def as_nobody(memlock_bytes: int) -> list[str]:
    """A command prefix: a user whom the memlock limit binds, but who can read any checkout."""
    require()
    return [
        *("prlimit", f"--memlock={memlock_bytes}"),
        *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
        *("--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
    ]
