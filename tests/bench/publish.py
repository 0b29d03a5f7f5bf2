"""Writes results into docs/reference/benchmarks.md, its chart, and the README.

The files, from ./dev bench --json, are laid in order over the results that were published before,
in tests/bench/results.json. A row that failed never replaces one that was measured.
"""

import argparse
import re
import sys
from pathlib import Path
from statistics import median

import chart
import report
import saved
from model import BenchError, Result
from programs import ROOT
from report import number, table
from rows import ALL_ROWS
from rows.costs import BYTES, DOORBELLS, SERVER, TRIPS

BLOCK = re.compile(r"(<!-- bench: ([\w-]+) -->\n).*?(<!-- /bench -->)", re.DOTALL)
CHARTED = {
    "rdma": "Over RDMA",
    "peers": "From Python over RDMA",
    "local": "On the server's host",
    "disk": "With a disk",
    "cluster": "In a cluster",
    "resp": "The Redis port",
    "python": "From Python on the server's host",
}
HEADLINES = {
    "rdma-get-warm": "GET over RDMA",
    "rdma-put": "PUT over RDMA",
    "mooncake-get": "4 KiB GET from Python over RDMA",
    "infinistore-get": "4 KiB GET from Python over RDMA",
    "local-get": "GET on the server's host",
    "local-put": "PUT on the server's host, no disk",
    "disk-put-rate": "Synced PUTs, 50 in flight",
    "resp-get-pipelined": "Pipelined GET on the Redis port",
    "cluster-failover": "From a primary's death to the next acknowledged write",
}
# What the estimate assumes.
ROUND_TRIP_US, BYTES_PER_US, INSTRUCTIONS_PER_US = 2.5, 11_500, 4000


def merge(paths: list[Path]) -> list[Result]:
    merged: dict[str, Result] = {}
    for path in paths:
        for result in saved.read(path):
            name = result.row.name
            if result.quick:
                raise BenchError(f"{path} is from a --quick run, whose figures mean nothing")
            if result.samples or name not in merged or not merged[name].samples:
                merged[name] = result
            else:
                print(f"{name} keeps its earlier result: {result.error}", file=sys.stderr)
    return [merged[row.name] for row in ALL_ROWS if row.name in merged]


def counts(results: list[Result]) -> list[tuple[str, float, dict[str, float]]]:
    """Each measured operation's name, its client's instructions, and its other counts."""
    return [
        (result.row.title, median(s.ours), {name: median(x) for name, x in s.others.items()})
        for result in results
        if (s := result.samples)
    ]


def costs(results: list[Result]) -> str:
    heads = ["Operation", "Round trips", "Doorbells", "Bytes"]
    heads += ["Client's instructions", "Server's instructions"]
    lines = [
        [title, *map(number, (n[TRIPS], n[DOORBELLS], n[BYTES], client, round(n[SERVER])))]
        for title, client, n in counts(results)
    ]
    return table(heads, lines)


def estimate(results: list[Result]) -> str:
    def millions(instructions: float) -> str:
        return f"{INSTRUCTIONS_PER_US / instructions:.1f} M"

    lines = []
    for title, client, n in counts(results):
        work_us = (client + n[SERVER]) / INSTRUCTIONS_PER_US + n[BYTES] / BYTES_PER_US
        shared = min(n[DOORBELLS], 1)  # A batch waits once for all.
        call_us = n[TRIPS] * ROUND_TRIP_US + work_us / shared
        server = millions(n[SERVER]) if n[SERVER] >= 1 else "no bound"
        lines.append([title, f"{call_us:.2g} µs", millions(client), server])
    heads = ["Operation", "Estimated time of its call", "Most a second, for a client's core"]
    return (
        f"It assumes {ROUND_TRIP_US:g} µs for a round trip through one switch, "
        f"{BYTES_PER_US / 1000:g} GB/s of payload, and {INSTRUCTIONS_PER_US / 1000:g} instructions "
        f"a nanosecond.\n\n{table([*heads, 'For a worker'], lines)}"
    )


def headlines(results: list[Result]) -> str:
    lines = []
    for result in sorted(results, key=lambda each: list(HEADLINES).index(each.row.name)):
        row, samples = result.row, result.samples
        if samples and row.target:
            ratio = report.ratio(result)
            if row.target.of == "ratio":
                ratio += " the time" if row.target.sense == "at most" else " the rate"
            work = HEADLINES[row.name].replace("RDMA", result.device)
            lines.append([work, f"{number(median(samples.ours))} {row.unit}", row.baseline, ratio])
    return table(["Work", "rdmakv", "Beside", "Ratio"], lines) if lines else ""


def blocks(results: list[Result]) -> dict[str, str]:
    topics = report.by_topic(results)
    texts = {topic: report.section(each) for topic, each in topics.items()}
    if "costs" in topics:
        texts |= {"costs": costs(topics["costs"]), "estimate": estimate(topics["costs"])}
    machines = sorted({result.machine for result in results if result.samples})
    texts["machine"] = f"Measured on {'; and on '.join(machines)}."
    texts["headlines"] = headlines([each for each in results if each.row.name in HEADLINES])
    return texts


def rewrite(page: Path, texts: dict[str, str]) -> set[str]:
    """A block with no results stays as it is. Returns the names of the page's blocks."""
    old = page.read_text(encoding="utf-8")

    def fill(block: re.Match[str]) -> str:
        text = texts.get(block[2])
        return f"{block[1]}{text}\n{block[3]}" if text else block[0]

    page.write_text(BLOCK.sub(fill, old), encoding="utf-8")
    return {block[2] for block in BLOCK.finditer(old)}


def publish(root: Path, paths: list[Path]) -> None:
    kept = root / "tests/bench/results.json"
    results = merge([kept, *paths] if kept.exists() else paths)
    texts, topics = blocks(results), report.by_topic(results)
    groups = {}
    for topic, heading in CHARTED.items():
        timed = [each for each in topics.get(topic, []) if each.samples and not each.row.counted]
        if timed:
            groups[heading.replace("RDMA", timed[0].device)] = timed
    saved.write(kept, results)
    (root / "docs/reference/benchmarks.svg").write_text(chart.svg(groups), encoding="utf-8")
    placed = rewrite(root / "docs/reference/benchmarks.md", texts) | rewrite(
        root / "README.md", texts
    )
    for name in sorted(texts.keys() - placed):
        print(f"no page has the block <!-- bench: {name} -->", file=sys.stderr)
    verdicts = {result.row.name: report.verdict(result) for result in results}
    for verdict in ("missed", "not run"):
        names = [row.name for row in ALL_ROWS if verdicts.get(row.name, "not run") == verdict]
        print(f"{verdict}: {' '.join(names) or 'none'}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench --publish", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout to write in")
    arguments = parser.parse_args()
    try:
        publish(arguments.root, arguments.files)
    except (BenchError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
