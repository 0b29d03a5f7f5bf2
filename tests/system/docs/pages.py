"""Reading the manual's pages: their examples, links and headings."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

FENCE = re.compile(r"^(?:<!-- not run: ([^\n]+) -->\n)? *```(\w*)\n(.*?)^ *```$", re.M | re.S)


@dataclass(frozen=True)
class Example:
    language: str
    text: str


def examples(page: Path) -> list[Example]:
    """Those in shell or Python, but for any that follow a line `<!-- not run: WHY -->`."""
    return [
        Example(language, text)
        for excuse, language, text in FENCE.findall(page.read_text())
        if language in ("sh", "python") and not excuse
    ]


def prose(page: Path) -> str:
    return FENCE.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from headings."""
    found: set[str] = set()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.M):
        name = re.sub(r"[^\w\- ]", "", re.sub(r"\]\([^)]*\)", "", heading).lower()).replace(
            " ", "-"
        )
        found.add(next(n for n in (name, *(f"{name}-{i}" for i in range(1, 9))) if n not in found))
    return found


def links(page: Path) -> list[tuple[Path, str]]:
    """The file and the anchor of each link that stays within the project."""
    targets = re.findall(
        r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))
    )
    return [((page.parent / unquote(path)).resolve() if path else page, at) for path, at in targets]


def broken_links(pages: list[Path]) -> list[str]:
    return [
        f"{page}: {target}#{anchor}"
        for page in pages
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
