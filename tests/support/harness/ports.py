"""Ports that no other test takes, even one in another process."""

import random
import socket

# The kernel lets one socket have each abstract name, and frees it when its process ends.
_claims: list[socket.socket] = []


def free_port() -> int:
    """Ours until release_ports(), whether or not a server has bound it. It is below the kernel's
    own choices, so that no connection takes it while a server restarts."""
    while True:
        port = random.SystemRandom().randrange(10000, 32000)
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0rdmakv-test-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        return port


def free_ports(count: int) -> list[int]:
    return [free_port() for _ in range(count)]


def release_ports() -> None:
    while _claims:
        _claims.pop().close()
