"""Results in a JSON file."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from model import BenchError, Result, Row, Samples
from report import verdict
from rows import ALL_ROWS


def to_json(result: Result) -> dict[str, Any]:
    row, samples = result.row, result.samples
    return {
        "name": row.name,
        "unit": row.unit,
        "machine": result.machine,
        "device": result.device,
        "quick": result.quick,
        "samples": asdict(samples) if samples else None,
        "score": row.target.score(samples) if row.target and samples else None,
        "verdict": verdict(result),
        "error": result.error,
    }


def from_json(row: Row, entry: dict[str, Any]) -> Result:
    samples = Samples(**entry["samples"]) if entry["samples"] else None
    return Result(row, samples, entry["error"], entry["device"], entry["machine"], entry["quick"])


def write(path: Path, results: list[Result]) -> None:
    """A row to a line. The file is whole at every moment."""
    lines = ",\n".join(json.dumps(to_json(result), ensure_ascii=False) for result in results)
    unfinished = path.with_name(path.name + ".part")
    unfinished.write_text(f'{{"rows": [\n{lines}\n]}}\n', encoding="utf-8")
    unfinished.replace(path)


def read(path: Path) -> list[Result]:
    """Leaves out rows that the benchmark no longer has."""
    rows = {row.name: row for row in ALL_ROWS}
    try:
        entries = json.loads(path.read_text(encoding="utf-8"))["rows"]
        return [from_json(rows[entry["name"]], entry) for entry in entries if entry["name"] in rows]
    except (ValueError, KeyError, TypeError) as error:
        raise BenchError(f"{path} is not from ./dev bench --json: {error!r}") from error
