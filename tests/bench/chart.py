"""An SVG chart of how each row stands to its baseline."""

import math
from html import escape
from statistics import median

from model import Result
from report import TIMES, number, verdict

WIDTH, LABELS, RIGHT, LINE, TOP = 900, 500, 60, 19, 64
MET, MISSED, INK, GRID = "#2b6cb0", "#c05621", "#1a202c", "#cbd5e0"


def advantage(result: Result) -> tuple[float, float]:
    """How many times better than its baseline the row is, and should be."""
    target, samples = result.row.target, result.samples
    assert target and samples
    score, bound = target.score(samples), target.bound
    if target.sense != "at least":
        score, bound = 1 / score, 1 / bound
    if target.or_under:  # the easier of its two bounds
        bound = min(bound, median(samples.baseline) / median(samples.others[target.or_under]))
    return score, bound


def has_bar(result: Result) -> bool:
    target, samples = result.row.target, result.samples
    return bool(target and samples and target.of != "figure" and target.score(samples) > 0)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}"{style}>{escape(words.replace("`", ""))}</text>'


def line(x: float, top: float, bottom: float, colour: str, width: int = 1) -> str:
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{colour}" stroke-width="{width}"/>'


def svg(groups: dict[str, list[Result]]) -> str:
    """Takes the rows under each heading."""
    groups = {name: list(filter(has_bar, each)) for name, each in groups.items()}
    groups = {name: each for name, each in groups.items() if each}
    figures = [x for each in groups.values() for result in each for x in advantage(result)]
    low, high = math.log(min([0.4, *figures]) / 1.2), math.log(max([10, *figures]))
    bottom = TOP + LINE * sum(len(each) + 1 for each in groups.values())

    def x(factor: float) -> float:
        return LABELS + (math.log(factor) - low) / (high - low) * (WIDTH - LABELS - RIGHT)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 12}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(10, 20, "rdmakv's speed as a multiple of each baseline's", ' font-weight="bold"'),
        text(
            10,
            38,
            "A tick marks the target, and an orange bar misses it. The scale is logarithmic.",
        ),
    ]
    for factor in (0.1, 0.5, 1, 2, 10, 100):
        if low <= math.log(factor) <= high:
            parts.append(line(x(factor), TOP - 4, bottom, INK if factor == 1 else GRID))
            parts.append(text(x(factor), TOP - 8, f"{factor:g}{TIMES}", ' text-anchor="middle"'))
    y = TOP
    for name, each in groups.items():
        parts.append(text(10, y + 14, name, ' font-weight="bold"'))
        y += LINE
        for result in each:
            score, bound = advantage(result)
            left, right = sorted((x(1), x(score)))
            colour = MET if verdict(result) == "met" else MISSED
            title = result.row.title.removesuffix(", median").removesuffix(", mean")
            label = f"{title} / {result.row.baseline}"
            parts += [
                text(
                    20,
                    y + 13,
                    label if len(label) < 76 else f"{result.row.name} / {result.row.baseline}",
                ),
                f'<rect x="{left:.1f}" y="{y + 3}" width="{max(right - left, 1):.1f}" '
                f'height="{LINE - 6}" fill="{colour}"/>',
                line(x(bound), y + 1, y + LINE - 1, INK, 2),
                text(max(right, x(bound)) + 6, y + 13, number(score) + TIMES),
            ]
            y += LINE
    return "\n".join([*parts, "</svg>", ""])
