"""Every link of the manual leads somewhere, in the checkout and where it is installed."""

import re

from pages import broken_links, links

from harness import run
from harness.process import BUILD, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_a_missing_page_or_heading_is_noticed(folder):
    page = folder / "page.md"
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](#d) [3](no.md) [4](https://x) `[5](no.md)`\n")
    assert broken_links([page]) == [f"{page}: {page}#d", f"{page}: {folder.resolve()}/no.md#"]


def test_links_in_the_checkout():
    assert broken_links(PAGES) == []


def test_links_in_the_installed_manual(folder):
    run("cmake", "--install", BUILD, "--component", "documents", "--prefix", folder)
    installed = sorted(folder.rglob("*.md"))
    assert len(installed) == len(PAGES)
    assert broken_links(installed) == []


def test_the_contents_list_every_page():
    listed = {target for target, _ in links(ROOT / "docs/README.md")}
    assert {*PAGES} - listed <= {ROOT / "README.md", ROOT / "docs/README.md"}


def test_pages_that_the_source_names_exist():
    files = [path for path in ROOT.iterdir() if path.is_file()]
    for part in ("client", "common", "conf", "deploy", "docker", "include", "packaging", "server"):
        files += [path for path in (ROOT / part).rglob("*") if path.is_file()]
    named = {
        name.decode()
        for path in files
        if path.suffix != ".pyc"
        for name in re.findall(rb"\bdocs/[\w/-]+\.md", path.read_bytes())
    }
    assert named
    assert [name for name in sorted(named) if not (ROOT / name).exists()] == []
