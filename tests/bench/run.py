"""Runs the benchmarks, each beside its baseline, and prints Markdown tables.

Rows over RDMA use the device at $RKV_TEST_ADDR, or else run in the lab. The exit status is 1 if a
row could not be measured. A missed target shows in the table only.

./dev bench --publish FILE... writes the results in those files into the documentation.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import report
import saved
from model import BenchError, Host, Result, Row, Setting
from programs import ROOT
from rows import ALL_ROWS, TOPICS

GROUPS = {
    "timed": [row for row in ALL_ROWS if not row.counted],
    "counted": [row for row in ALL_ROWS if row.counted],
}
LAB_SECONDS = 7200


def parse_arguments() -> tuple[argparse.Namespace, list[Row]]:
    names = "\n".join(
        f"  {topic}: {' '.join(row.name for row in rows)}" for topic, rows in TOPICS.items()
    )
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog=f"topics and their rows:\n{names}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="ROW",
        help="a row, a topic, `timed` or `counted`; by default all",
    )
    add("--trace", type=Path, metavar="FILE", help="an unpacked LLM trace, for the hit ratios")
    add("--quick", action="store_true", help="only check that the rows work")
    add("--json", type=Path, metavar="FILE", help="save every sample there, after each row")
    add("--dir", type=Path, default=ROOT / "build", help="a folder on the disk to measure")
    add("--limit", type=int, default=0, metavar="SECONDS", help="give up on a row after this long")
    add("--remote", metavar="COMMAND", help="runs a line of shell on the servers' host: 'ssh HOST'")
    add("--remote-address", metavar="ADDRESS", help="of that host's RDMA device")
    add(
        "--against",
        type=Path,
        metavar="FOLDER",
        help="run each row again with the kvserver, kvctl and kvbench there, and compare",
    )
    add("--in-lab", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()

    known = TOPICS | GROUPS | {row.name: [row] for row in ALL_ROWS}
    for name in arguments.names:
        if name not in known:
            parser.error(f"there is no row or topic '{name}'. There are:\n{names}")
    if arguments.limit < 0:
        parser.error("--limit takes 0, for none, or more")
    if bool(arguments.remote) != bool(arguments.remote_address):
        parser.error("--remote and --remote-address go together")
    if arguments.remote and not os.environ.get("RKV_TEST_ADDR"):
        parser.error("--remote needs an active RDMA device on this host too")
    if arguments.trace and not arguments.trace.is_file():
        parser.error(f"there is no file {arguments.trace}")
    for folder in (arguments.dir, arguments.json.parent if arguments.json else arguments.dir):
        if not folder.is_dir():
            parser.error(f"there is no folder {folder}")
    wanted = [row for name in arguments.names or TOPICS for row in known[name]]
    if arguments.against and not (arguments.against / "kvserver").is_file():
        parser.error(f"there is no kvserver in {arguments.against}")
    return arguments, [row for row in ALL_ROWS if row in wanted]


def is_software_rdma() -> bool:
    devices = Path("/sys/class/infiniband").glob("*")
    return all(device.name.startswith(("rxe", "siw")) for device in devices)


def give_up(*_: object) -> None:
    raise BenchError("it ran past --limit")


def measure(row: Row, arguments: argparse.Namespace) -> Result:
    result = Result(row, machine=report.machine(), quick=arguments.quick)
    if row.needs == "trace" and not arguments.trace:
        result.error = "it needs --trace FILE"
        return result
    address = os.environ["RKV_TEST_ADDR"] if row.needs in ("rdma", "lab") else ""
    software, host = is_software_rdma(), Host(address)
    if address:
        device = "software RDMA" if software else "an RDMA adapter"
        result.device = "emulated soft-RoCE" if "RKV_LAB" in os.environ else device
    if arguments.remote and row.two_hosts:
        host = Host(arguments.remote_address, tuple(shlex.split(arguments.remote)))
        result.device += ", between two hosts"

    start = time.monotonic()
    signal.alarm(arguments.limit)
    try:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.dir.resolve()) as folder:
            setting = Setting(
                Path(folder), arguments.quick, address, software, arguments.trace, host
            )
            result.samples = row.measure(setting)
    except (BenchError, OSError) as error:
        result.error = str(error)
    except Exception as error:  # A fault in one row must not lose the others.
        traceback.print_exc()
        result.error = repr(error)
    signal.alarm(0)
    outcome = result.error or report.brief(result)
    print(f"{row.name}: {outcome} [{time.monotonic() - start:.0f} s]", file=sys.stderr, flush=True)
    return result


def measure_in_lab(
    rows: list[Row], arguments: argparse.Namespace, meanwhile: Iterator[Result]
) -> Iterator[Result]:
    """The guest prints each result as a line. If it stops, another takes the rows that are left."""
    command = [str(ROOT / "dev"), "lab", "--timeout", str(LAB_SECONDS), sys.executable, "-B"]
    command += [str(Path(__file__).resolve()), "--in-lab", "--dir", "/scratch"]
    command += ["--quick"] * arguments.quick + ["--limit", str(arguments.limit)]
    left = list(rows)
    while left:
        names = [row.name for row in left]
        with subprocess.Popen(command + names, stdout=subprocess.PIPE, cwd=ROOT) as lab:
            assert lab.stdout
            try:
                yield from meanwhile
                for line in lab.stdout:
                    result = saved.from_json(left.pop(0), json.loads(line))
                    result.machine = report.machine()
                    yield result
                status = lab.wait()
            finally:
                lab.terminate()
        if left:
            yield Result(left.pop(0), error=f"the lab exited with {status}")
    yield from meanwhile


def measure_all(rows: list[Row], arguments: argparse.Namespace) -> Iterator[Result]:
    here = {"lab": "RKV_LAB" in os.environ, "rdma": bool(os.environ.get("RKV_TEST_ADDR"))}

    def split(group: str) -> tuple[list[Row], Iterator[Result]]:
        chosen = [row for row in rows if row in GROUPS[group]]
        in_lab = [row for row in chosen if not here.get(row.needs, True)]
        return in_lab, (measure(row, arguments) for row in chosen if row not in in_lab)

    in_lab, on_host = split("timed")
    yield from on_host
    yield from measure_in_lab(in_lab, arguments, iter(()))
    in_lab, on_host = split("counted")
    yield from measure_in_lab(in_lab, arguments, meanwhile=on_host)


def measure_other(row: Row, arguments: argparse.Namespace) -> Result:
    """The row with the programs of --against, if it uses no others that speak to a server."""
    if row.needs or row.counted or row in TOPICS["python"] + TOPICS["model"]:
        return Result(row, error="it cannot be compared")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "result.json"
        command = [sys.executable, "-B", __file__, row.name, f"--json={path}"]
        command += [f"--dir={arguments.dir}", f"--limit={arguments.limit}"]
        command += ["--quick"] * arguments.quick
        variables = os.environ | {"RKV_BENCH_BIN": str(arguments.against.resolve())}
        print("against it, ", end="", file=sys.stderr, flush=True)
        subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=False)
        return saved.read(path)[0] if path.exists() else Result(row, error="it did not run")


def main() -> int:
    arguments, rows = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    signal.signal(signal.SIGALRM, give_up)
    results, others = [], []
    for result in measure_all(rows, arguments):
        results.append(result)
        if arguments.in_lab:
            print(json.dumps(saved.to_json(result)), flush=True)
        if arguments.json:
            saved.write(arguments.json, results)
        if arguments.against:
            others.append(measure_other(result.row, arguments))
    if not arguments.in_lab:
        print(report.markdown(results))
    if arguments.against:
        print(f"\n## Against {arguments.against}\n\n{report.comparison(results, others)}")

    def is_excused(row: Row) -> bool:
        return row.needs == "trace" and not arguments.trace and row.name not in arguments.names

    return int(any(result.error and not is_excused(result.row) for result in results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
