"""Results as Markdown."""

import os
import platform
import re
from pathlib import Path
from statistics import median

from model import Result
from rows import TOPICS

TIMES = "\N{MULTIPLICATION SIGN}"


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    kernel = ".".join(os.uname().release.split(".")[:2])
    return f"{cores} cores of {model[1] if model else platform.machine()}, Linux {kernel}"


def number(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def summary(figures: list[float], unit: str) -> str:
    low, high = number(min(figures)), number(max(figures))
    return f"{number(median(figures))} {unit}" + (f" ({low} to {high})" if low != high else "")


def verdict(result: Result) -> str:
    if not result.samples:
        return "not run"
    if not result.row.target or result.quick:
        return "ran"
    return "met" if result.row.target.is_met(result.samples) else "missed"


def suffix(result: Result) -> str:
    target = result.row.target
    return (
        {"ratio": TIMES, "speedup": f"{TIMES} the speed", "figure": ""}[target.of] if target else ""
    )


def ratio(result: Result) -> str:
    if not result.samples or not result.row.target or not suffix(result):
        return ""
    return number(result.row.target.score(result.samples)) + suffix(result)


def baselines(result: Result) -> str:
    if not result.samples:
        return ""
    row, samples = result.row, result.samples
    if not samples.baseline:
        return ", ".join(f"{name} {number(median(each))}" for name, each in samples.others.items())
    series = {row.baseline: samples.baseline} | samples.others
    return "; ".join(f"{name}: {summary(each, row.unit)}" for name, each in series.items())


def goal(result: Result) -> str:
    target = result.row.target
    if not target:
        return ""
    text = f"{target.sense} {target.bound:g}{suffix(result)}"
    text += f", or under {target.or_under}" if target.or_under else ""
    return f"{text}: **missed**" if verdict(result) == "missed" else text


def brief(result: Result) -> str:
    assert result.samples
    parts = [summary(result.samples.ours, result.row.unit), baselines(result), ratio(result)]
    return "; ".join(part for part in [*parts, verdict(result)] if part)


def table(heads: list[str], lines: list[list[str]]) -> str:
    head, *body = ("| " + " | ".join(line) + " |" for line in [heads, *lines])
    return "\n".join([head, "|---" * len(heads) + "|", *body])


def cells(result: Result) -> list[str]:
    row, samples = result.row, result.samples
    return [
        f"`{row.name}`",
        row.title,
        summary(samples.ours, row.unit) if samples else "**not run**",
        baselines(result),
        str(len(samples.ours)) if samples else "",
        ratio(result),
        goal(result),
    ]


def names_by_text(pairs: list[tuple[Result, str]]) -> dict[str, str]:
    """For each text, the rows that have it."""
    names: dict[str, list[str]] = {}
    for result, text in pairs:
        if text:
            names.setdefault(" ".join(text.split()), []).append(f"`{result.row.name}`")
    return {text: ", ".join(each) for text, each in names.items()}


def notes(results: list[Result]) -> str:
    """Where the rows ran, and what they add. Rows that say the same share a line."""
    places = names_by_text([(each, each.device and f"over {each.device}") for each in results])
    if len(places) == 1 and all(each.device for each in results):
        places = dict.fromkeys(places, "All")
    said = names_by_text([(r, r.samples.note if r.samples else r.error) for r in results])
    return "\n".join(f"- {names}: {text}" for text, names in (places | said).items())


def observations(results: list[Result]) -> str:
    seen = names_by_text([(each, each.samples.observed) for each in results if each.samples])
    return "".join(f"\n- {names}, in this run: {text}" for text, names in seen.items())


def section(results: list[Result]) -> str:
    heads = ["Row", "Work", "rdmakv", "Baseline", "Runs", "Ratio", "Target"]
    return f"{table(heads, [cells(result) for result in results])}\n\n{notes(results)}".strip()


def comparison(results: list[Result], others: list[Result]) -> str:
    lines = []
    for ours, other in zip(results, others, strict=True):
        if ours.samples and other.samples:
            mine, theirs, unit = ours.samples.ours, other.samples.ours, ours.row.unit
            change = number(median(mine) / median(theirs)) + TIMES if median(theirs) else ""
            lines.append([f"`{ours.row.name}`", summary(mine, unit), summary(theirs, unit), change])
    return table(["Row", "This tree", "The other", "Ratio"], lines)


def by_topic(results: list[Result]) -> dict[str, list[Result]]:
    found = {result.row.name: result for result in results}
    topics = {
        topic: [found[row.name] for row in rows if row.name in found]
        for topic, rows in TOPICS.items()
    }
    return {topic: each for topic, each in topics.items() if each}


def markdown(results: list[Result]) -> str:
    parts = [f"Medians, with the lowest and highest run. Measured on {machine()}."]
    if any(result.quick for result in results):
        parts.append("A quick run uses far less data than the rows name: its figures mean nothing.")
    for topic, each in by_topic(results).items():
        parts.append(f"## {topic}\n\n{section(each)}{observations(each)}")
    return "\n\n".join(parts)
