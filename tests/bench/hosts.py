"""Runs the RDMA tests and benchmarks on this host's adapter and another's, and writes a report.

Both hosts need the checkout at the same path, and `ulimit -l unlimited`. Servers with no secret
listen on both adapters' addresses meanwhile. The exit status is 1 if any part failed.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from model import MIB, BenchError, Host
from programs import BIN, HERE, ROOT, kvserver, run
from report import number, table

DESCRIBE = """
uname -srm; grep -m1 'model name' /proc/cpuinfo; echo "$(nproc) cores; memlock $(ulimit -l)"
cd /sys/class/infiniband
grep -s . */fw_ver */hca_type */board_id */device/numa_node */device/current_link_* \
    */ports/*/rate */ports/*/state */ports/*/link_layer
grep -s DRIVER */device/uevent; true
"""
# kvbench checks every value that it reads. With few keys, reads meet writes.
LOADS: dict[str, dict[str, object]] = {
    "64 B, four clients on 100 keys": {"keys": 100, "clients": 4},
    "4 KiB, in asynchronous batches": {
        "keys": 500,
        "value_size": 4096,
        "batch": 16,
        "in_flight": 4,
    },
    "300 KB, copied": {"keys": 8, "value_size": 300_000, "clients": 2},
    "300 KB, registered": {"keys": 8, "value_size": 300_000, "batch": 4, "register": True},
    "4 MiB, registered": {"keys": 2, "value_size": 4 * MIB, "clients": 2, "register": True},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev hosts", description=__doc__)
    add = parser.add_argument
    add("remote", metavar="COMMAND", help="runs a line of shell on the other host: 'ssh HOST'")
    add("address", metavar="ADDRESS", help="of that host's RDMA device")
    add("--report", type=Path, default=ROOT / "build/rdma-report.md", metavar="FILE")
    add("--quick", action="store_true", help="only check that each part works")
    arguments = parser.parse_args()
    if not os.environ.get("RKV_TEST_ADDR"):
        parser.error("this host has no active RDMA device with an IPv4 address; see kvctl doctor")
    if not arguments.report.parent.is_dir():
        parser.error(f"there is no folder {arguments.report.parent}")
    return arguments


def quoted(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.strip().splitlines())


def whole_output(*command: object) -> str:
    """What it printed, which is also the error if it fails."""
    done = subprocess.run([str(word) for word in command], capture_output=True, check=False)
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise BenchError(f"{output}\n{done.stderr.decode(errors='replace')}")
    return output


def describe(host: Host) -> str:
    return quoted(run(*(host.shell or ("sh", "-c")), DESCRIBE))


def doctor(host: Host) -> str:
    with kvserver(host, memory="16M") as server:
        return quoted(whole_output(BIN / "kvctl", "-t", "60s", "doctor", server.url))


def mixed_loads(host: Host, quick: bool) -> str:
    lines = []
    with kvserver(host, memory="128M", threads=2) as server:
        for title, options in LOADS.items():
            duration = "1s" if quick else "20s"
            done = server.bench(workload="a", duration=duration, timeout="60s", **options)
            lines.append([title, number(done["ops"])])
    return table(["Half gets, half puts", "Operations, with no error or wrong byte"], lines)


def tests(quick: bool) -> str:
    with TemporaryDirectory() as reports:
        suite = [ROOT / "tests/support/dev/suite", ROOT / "build", f"{reports}/rdma", "rdma"]
        return quoted(whole_output(*suite, "transport_test" if quick else ""))


def benchmarks(arguments: argparse.Namespace) -> str:
    command = [sys.executable, "-B", ROOT / "tests/bench/run.py"]
    command += ["--remote", arguments.remote, "--remote-address", arguments.address]
    rows = ["rdma-put", "rdma-get-long", "--quick"] if arguments.quick else ["rdma"]
    return whole_output(*command, *rows).replace("## rdma\n\n", "")


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    host = Host(arguments.address, tuple(shlex.split(arguments.remote)))
    parts: dict[str, Callable[[], str]] = {
        "Release": lambda: quoted(run(BIN / "kvserver", "--version")),
        "The clients' host": partial(describe, HERE),
        "The servers' host": partial(describe, host),
        "The doctor": partial(doctor, host),
        "Checked loads between the hosts": partial(mixed_loads, host, arguments.quick),
        "The test suite, on the clients' adapter": partial(tests, arguments.quick),
        "Benchmarks between the hosts": partial(benchmarks, arguments),
    }
    text, failed = f"# rdmakv on two hosts, {time.strftime('%Y-%m-%d')}\n", False
    for title, part in parts.items():
        print(f"{title}...", file=sys.stderr, flush=True)
        try:
            text += f"\n## {title}\n\n{part()}\n"
        except (BenchError, OSError) as error:
            text += f"\n## {title}: FAILED\n\n{quoted(str(error))}\n"
            failed = True
        arguments.report.write_text(text, encoding="utf-8")
    print(f"{'Some part failed' if failed else 'All passed'}. The report is {arguments.report}.")
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
