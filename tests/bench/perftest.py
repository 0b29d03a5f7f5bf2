"""perftest's figures, as a check on the bare loops and as the baseline for long READs."""

import subprocess
import time

from model import MIB, BenchError
from programs import DEADLINE_S, free_port, run


def _result(program: str, address: str, size: int, iterations: int) -> list[float]:
    command = [program, "-R", "-F", "-p", str(free_port()), "-s", str(size), "-n", str(iterations)]
    with subprocess.Popen(
        [*command, "--source_ip", address],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            output = _when_listening(server, [*command, address])
        finally:
            server.kill()
    for line in output.splitlines():
        if line.split()[:2] == [str(size), str(iterations)]:
            return [float(word) for word in line.split()]
    raise BenchError(f"{program} printed no result: {output[-300:]}")


def _when_listening(server: "subprocess.Popen[str]", client: list[str]) -> str:
    """The server gives no sign once it listens, so the client tries until it is let in."""
    deadline = time.monotonic() + DEADLINE_S / 10
    while True:
        time.sleep(0.5)
        try:
            return run(*client)
        except BenchError as error:
            if server.poll() is not None:
                raise BenchError(f"{error}; its server said: {server.communicate()[1]}") from error
            if time.monotonic() > deadline:
                raise


def latency_us(program: str, address: str, size: int, iterations: int) -> float:
    """The median. ib_send_lat gives half a round trip."""
    return _result(program, address, size, iterations)[4]


def read_bytes_per_s(address: str, size: int, iterations: int) -> float:
    return _result("ib_read_bw", address, size, iterations)[3] * MIB
