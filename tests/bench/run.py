"""Runs the benchmarks, each beside its baseline, and prints a Markdown table.

Rows over RDMA use the device at $RKV_TEST_ADDR, or else all run in one boot of the lab. The exit
status is 1 if a row could not be measured. A missed target shows in the table only.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import report
from model import BenchError, Result, Row, Setting
from programs import ROOT
from rows import TOPICS

ALL_ROWS = [row for rows in TOPICS.values() for row in rows]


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
    add("names", nargs="*", metavar="ROW", help="a row or a topic; by default all")
    add("--trace", type=Path, metavar="FILE", help="an unpacked LLM trace, for the hit ratios")
    add("--quick", action="store_true", help="only check that the rows work")
    add("--json", type=Path, metavar="FILE", help="write every sample there too")
    add("--dir", type=Path, default=ROOT / "build", help="a folder on the disk to measure")
    add("--in-lab", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()

    known = TOPICS | {row.name: [row] for row in ALL_ROWS}
    for name in arguments.names:
        if name not in known:
            parser.error(f"there is no row or topic '{name}'. There are:\n{names}")
    if arguments.trace and not arguments.trace.is_file():
        parser.error(f"there is no file {arguments.trace}")
    for folder in (arguments.dir, arguments.json.parent if arguments.json else arguments.dir):
        if not folder.is_dir():
            parser.error(f"there is no folder {folder}")
    wanted = [row for name in arguments.names or TOPICS for row in known[name]]
    return arguments, [row for row in ALL_ROWS if row in wanted]


def is_software_rdma() -> bool:
    devices = Path("/sys/class/infiniband").glob("*")
    return all(device.name.startswith(("rxe", "siw")) for device in devices)


def measure(row: Row, arguments: argparse.Namespace) -> Result:
    result = Result(row)
    if row.needs == "trace" and not arguments.trace:
        result.error = "it needs --trace FILE"
        return result
    address = os.environ["RKV_TEST_ADDR"] if row.needs == "rdma" else ""
    software = arguments.in_lab or is_software_rdma()
    if address:
        device = "software RDMA" if software else "RDMA"
        result.device = "emulated soft-RoCE" if arguments.in_lab else device

    print(f"{row.name}: ", end="", file=sys.stderr, flush=True)
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.dir.resolve()) as folder:
        setting = Setting(Path(folder), arguments.quick, address, software, arguments.trace)
        try:
            result.samples = row.measure(setting)
        except (BenchError, OSError) as error:
            result.error = str(error)
    print(result.error or f"took {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    return result


def measure_in_lab(rows: list[Row], quick: bool) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "build") as folder:
        saved = Path(folder) / "results.json"
        command = [str(ROOT / "dev"), "lab", sys.executable, "-B", str(Path(__file__).resolve())]
        command += ["--in-lab", "--dir", "/scratch", "--json", str(saved)]
        command += ["--quick"] * quick + [row.name for row in rows]
        status = subprocess.run(command, stdout=sys.stderr, cwd=ROOT, check=False).returncode
        if not saved.exists():
            return [Result(row, error=f"the lab exited with {status}") for row in rows]
        found = {entry["name"]: entry for entry in json.loads(saved.read_text())["rows"]}
    return [report.from_json(row, found[row.name]) for row in rows]


def main() -> int:
    arguments, rows = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    has_device = bool(os.environ.get("RKV_TEST_ADDR"))
    for_lab = [row for row in rows if row.needs == "rdma" and not has_device]
    results = [measure(row, arguments) for row in rows if row not in for_lab]
    if for_lab:
        results += measure_in_lab(for_lab, arguments.quick)
    results.sort(key=lambda result: rows.index(result.row))

    if not arguments.in_lab:
        print(report.markdown(results, arguments.quick))
    if arguments.json:
        entries = [report.to_json(result) for result in results]
        document = {"machine": report.machine(), "quick": arguments.quick, "rows": entries}
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")

    def is_excused(row: Row) -> bool:
        return row.needs == "trace" and not arguments.trace and row.name not in arguments.names

    return int(any(result.error and not is_excused(result.row) for result in results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
