"""perftest's figures, as a check on the bare loops and as the baseline for long values."""

import time

from model import MIB, BenchError, Host
from programs import DEADLINE_S, daemon, free_port, run


def _result(program: str, host: Host, size: int, iterations: int) -> list[float]:
    command = [program, "-R", "-F", "-p", free_port(), "-s", size, "-n", iterations]
    with daemon("", *command, "--source_ip", host.address, host=host):
        output = _when_listening([*command, host.address])
    for line in output.splitlines():
        if line.split()[:2] == [str(size), str(iterations)]:
            return [float(word) for word in line.split()]
    raise BenchError(f"{program} printed no result: {output[-300:]}")


def _when_listening(client: list[object]) -> str:
    """The server gives no sign once it listens, so the client tries until it is let in."""
    deadline = time.monotonic() + DEADLINE_S / 10
    while True:
        time.sleep(0.5)
        try:
            return run(*client)
        except BenchError:
            if time.monotonic() > deadline:
                raise


def latency_us(program: str, host: Host, size: int, iterations: int) -> float:
    """The median. ib_send_lat gives half a round trip."""
    return _result(program, host, size, iterations)[4]


def bytes_per_s(program: str, host: Host, size: int, iterations: int) -> float:
    return _result(program, host, size, iterations)[3] * MIB
