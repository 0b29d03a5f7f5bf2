"""Checks that the product's C code depends one way, and that each name has one definition.

It reports a cycle of includes between modules (x.c with x.h), a cycle of calls between .c files, a
struct, union or enum tag or an RKV_ macro that two files define, and an include between folders
that the table under "## Imports" in docs/internals/architecture.md does not allow.

A row of that table has a folder in backticks, its purpose, and the folders that it may import, in
backticks. A file belongs to the nearest folder that has a row. `common/*` stands for common and
every row under it.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PRODUCT = ("client", "common", "include", "server")
PAGE = "docs/internals/architecture.md"

COMMENT_OR_LITERAL = re.compile(r"""/\*.*?\*/|//[^\n]*|"(\\.|[^"\\\n])*"|'(\\.|[^'\\\n])*'""", re.S)
INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">]+)[">]', re.M)
MACRO = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(RKV_\w+)", re.M)
TAG = re.compile(r"\b(?:struct|union|enum)\s+(?:__attribute__\s*\(\([^{;]*\)\)\s*)?(\w+)\s*\{")

# For each node, those that it depends on, each with the reason.
Graph = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Finding:
    paths: list[str]  # the files that it is about
    text: str


def without_comments(text: str) -> str:
    return COMMENT_OR_LITERAL.sub(lambda match: " " if match[0][0] == "/" else match[0], text)


def read_sources(root: Path) -> dict[str, str]:
    paths = sorted(path for top in PRODUCT for path in (root / top).rglob("*.[ch]"))
    return {str(path.relative_to(root)): without_comments(path.read_text()) for path in paths}


def includes(sources: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Each file with each of the product's headers that it includes."""
    for path, text in sources.items():
        for name in INCLUDE.findall(text):
            folders = (os.path.dirname(path), "", "include")
            places = (os.path.normpath(os.path.join(folder, name)) for folder in folders)
            if header := next((place for place in places if place in sources), None):
                yield path, header


def shortest_cycle(graph: Graph, start: str) -> list[str]:
    """Empty if none passes through `start`."""
    walks, seen = deque([[start]]), {start}
    while walks:
        walk = walks.popleft()
        for node in graph.get(walk[-1], {}):
            if node == start:
                return walk
            if node not in seen:
                seen.add(node)
                walks.append([*walk, node])
    return []


def cycles(graph: Graph, what: str) -> Iterator[Finding]:
    """Enough of them to name every node that is on one."""
    named: set[str] = set()
    for cycle in sorted((shortest_cycle(graph, node) for node in sorted(graph)), key=len):
        if not named.issuperset(cycle):
            named.update(cycle)
            steps = zip(cycle, cycle[1:] + cycle[:1], strict=True)
            reasons = "".join(f"\n    {graph[a][b]}" for a, b in steps)
            yield Finding(cycle, f"a cycle of {what}:{reasons}")


def module_of(path: str) -> str:
    return os.path.splitext(path)[0]


def include_cycles(sources: dict[str, str]) -> Iterator[Finding]:
    graph: Graph = defaultdict(dict)
    for path, header in includes(sources):
        if module_of(path) != module_of(header):
            graph[module_of(path)].setdefault(module_of(header), f"{path} includes {header}")
    return cycles(graph, "includes")


def objects(root: Path, build: Path) -> dict[str, Path]:
    """The object of each of the product's .c files. Tests compile some of them again."""
    found = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = os.path.relpath(os.path.realpath(entry["file"]), root)
        output = re.search(r" -o (\S+)", entry["command"])
        if output and all(each.split("/")[0] in PRODUCT for each in (path, output[1])):
            found[path] = build / output[1]
    return found


def call_cycles(root: Path, build: Path) -> Iterator[Finding]:
    """Taking a function's address, or using a variable, counts as a call."""
    homes, uses = defaultdict(list), defaultdict(list)
    for path, compiled in objects(root, build).items():
        if not compiled.exists():
            yield Finding([path], f"{path} is not compiled in {build}, so its calls are unknown")
            continue
        command = ["nm", "--extern-only", "--portability", str(compiled)]
        for line in subprocess.check_output(command, text=True).splitlines():
            symbol, kind = line.split()[:2]
            if kind == "U":
                uses[path].append(symbol)
            else:
                homes[symbol].append(path)
    graph: Graph = defaultdict(dict)
    for path, symbols in uses.items():
        called = defaultdict(list)
        for symbol in filter(homes.__contains__, symbols):
            # Two programs may each have a function of this name.
            _, home = max((len(os.path.commonpath([path, home])), home) for home in homes[symbol])
            called[home].append(symbol)
        for home, names in called.items():
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            graph[path][home] = f"{path} uses {', '.join(names[:3])}{more} of {home}"
    yield from cycles(graph, "calls")


def second_definitions(sources: dict[str, str]) -> Iterator[Finding]:
    """One file may define a name twice, in the branches of an #if."""
    homes = defaultdict(set)
    for path, text in sources.items():
        code = COMMENT_OR_LITERAL.sub(" ", text)
        for kind, pattern in (("tag", TAG), ("macro", MACRO)):
            for name in pattern.findall(code):
                homes[f"the {kind} {name}"].add(path)
    for name, paths in sorted(homes.items()):
        if len(paths) > 1:
            yield Finding(sorted(paths), f"{name} is defined in {' and '.join(sorted(paths))}")


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def read_table(root: Path) -> dict[str, list[str]]:
    """The names that each row has in its last cell."""
    section = re.search(r"^## Imports\n(.*?)(?=^#|\Z)", (root / PAGE).read_text(), re.M | re.S)
    rows = re.findall(r"^\| *`([^`]+)` *\|.*\|(.*)\| *$", section[1] if section else "", re.M)
    return {
        folder.rstrip("/"): [name.rstrip("/") for name in re.findall(r"`([^`]+)`", imports)]
        for folder, imports in rows
    }


def unlisted_imports(root: Path, sources: dict[str, str]) -> Iterator[Finding]:
    table = read_table(root)
    if not table:
        yield Finding([PAGE], f'{PAGE} has no table of folders under "## Imports"')
        return
    allowed: Graph = defaultdict(dict)
    for folder, names in table.items():
        if not (root / folder).is_dir():
            yield Finding([PAGE], f"{PAGE} has a row for {folder}, which is no folder")
        for name in names:
            rows = [row for row in table if name in (row, *wildcards(row))]
            if not rows:
                yield Finding([PAGE], f"{PAGE} lets {folder} import {name}, which has no row")
            allowed[folder].update({r: f"{folder} may import {r}" for r in rows if r != folder})
    for cycle in cycles(allowed, f"folders in {PAGE}"):
        yield Finding([PAGE], cycle.text)

    row_of = {
        path: max((row for row in table if is_within(path, row)), key=len, default="")
        for path in sources
    }
    for folder in sorted({os.path.dirname(path) for path, row in row_of.items() if not row}):
        yield Finding([PAGE, folder], f"{PAGE} has no row for {folder}")
    for path, header in includes(sources):
        ours, theirs = row_of[path], row_of[header]
        if ours and theirs and ours != theirs and theirs not in allowed[ours]:
            yield Finding([path], f"{path} includes {header}, but {ours} may not import {theirs}")


def wildcards(folder: str) -> list[str]:
    """Those that stand for it."""
    return [f"{above}/*" for above in (Path(folder), *Path(folder).parents)]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[3], help="the checkout")
    parser.add_argument("--build", type=Path, help="a build of it; without one, calls are ignored")
    parser.add_argument("paths", nargs="*", help="report only on these files and folders")
    arguments = parser.parse_args()
    root = arguments.root.resolve()

    sources = read_sources(root)
    findings = [*include_cycles(sources), *second_definitions(sources)]
    findings += unlisted_imports(root, sources)
    if arguments.build:
        findings += call_cycles(root, arguments.build)
    if wanted := [module_of(os.path.normpath(path)) for path in arguments.paths]:
        findings = [
            finding
            for finding in findings
            if any(is_within(module_of(path), each) for path in finding.paths for each in wanted)
        ]
    for finding in findings:
        print(finding.text)
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
