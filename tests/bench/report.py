"""Results as a Markdown table, and as JSON."""

import os
import platform
import re
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from model import Result, Row, Samples

TIMES = "\N{MULTIPLICATION SIGN}"
COLUMNS = ["Row", "Work", "rdmakv", "Baseline", "Runs", "Ratio", "Target", "Verdict"]


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {model[1] if model else platform.machine()}, Linux {os.uname()[2]}"


def number(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def summary(figures: list[float], unit: str) -> str:
    spread = f" ({number(min(figures))} to {number(max(figures))})" if len(figures) > 1 else ""
    return f"{number(median(figures))} {unit}{spread}"


def verdict(result: Result) -> str:
    if not result.samples:
        return "not run"
    return "met" if result.row.target.is_met(result.samples) else "missed"


def cells(result: Result, quick: bool) -> list[str]:
    row, samples, target = result.row, result.samples, result.row.target
    suffix = {"ratio": TIMES, "speedup": f"{TIMES} faster", "figure": ""}[target.of]
    measured = ["", "", "", ""]
    if samples:
        measured = [
            summary(samples.ours, row.unit),
            f"{row.baseline}: {summary(samples.baseline, row.unit)}" if samples.baseline else "",
            str(len(samples.ours)),
            number(target.score(samples)) + suffix if suffix else "",
        ]
    return [
        f"`{row.name}`",
        f"{row.title} ({result.device})" if result.device else row.title,
        *measured,
        f"{target.sense} {target.bound:g}{suffix}",
        "ran" if quick and samples else verdict(result),
    ]


def markdown(results: list[Result], quick: bool) -> str:
    table = [COLUMNS, ["---"] * len(COLUMNS), *(cells(result, quick) for result in results)]
    lines = [f"Medians, with the lowest and highest run. Measured on {machine()}."]
    if quick:
        lines.append("A quick run uses far less data than the rows name: its figures mean nothing.")
    lines += ["", *("| " + " | ".join(line) + " |" for line in table), ""]
    for result in results:
        if note := result.samples.note if result.samples else result.error:
            lines.append(f"- `{result.row.name}`: {' '.join(note.split())}")
    return "\n".join(lines)


def to_json(result: Result) -> dict[str, Any]:
    row, samples = result.row, result.samples
    return {
        "name": row.name,
        "title": row.title,
        "unit": row.unit,
        "baseline": row.baseline,
        "target": asdict(row.target),
        "device": result.device,
        "samples": asdict(samples) if samples else None,
        "score": row.target.score(samples) if samples else None,
        "verdict": verdict(result),
        "error": result.error,
    }


def from_json(row: Row, saved: dict[str, Any]) -> Result:
    samples = Samples(**saved["samples"]) if saved["samples"] else None
    return Result(row, samples, saved["error"], saved["device"])
