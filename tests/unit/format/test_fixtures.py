"""The fixtures stand for what released servers have written, so they never change."""

import hashlib

from harness.process import ROOT

FIXTURES = ROOT / "tests/support/fixtures"


def test_every_fixture_is_listed_and_unchanged():
    lines = (FIXTURES / "SHA256SUMS").read_text().splitlines()
    listed = {name: digest for digest, name in map(str.split, lines)}
    found = {
        str(path.relative_to(FIXTURES)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in FIXTURES.glob("format-*/**/*")
        if path.is_file()
    }
    assert len(listed) == len(lines)
    assert found == listed
