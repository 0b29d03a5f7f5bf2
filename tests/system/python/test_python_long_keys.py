"""Scans whose keys, bounds and cursors are as long as they can be."""

import pytest

from harness import kvctl

STEM = b"k" * 4094
KEYS = [STEM + b"%c%c" % (high, low) for high in b"abcdefghijklmnopqrst" for low in range(65, 91)]


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_a_scan_keeps_to_the_longest_bounds_and_resumes(serve, connect, transport, durability):
    client = connect(serve(durability=durability).url(transport))
    client.put_many({key: key[-2:] for key in [b"k" * 501, b"k" * 1024, *KEYS]})
    ordered = durability != "none"
    assert list(client.scan(KEYS[7], ordered=ordered)) == [(KEYS[7], KEYS[7][-2:])]

    bounds = {"start": KEYS[5], "stop": KEYS[-5], "ordered": ordered}
    scan = client.scan_keys(STEM, **bounds)
    first = [next(scan) for _ in range(300)]
    rest = list(client.scan_keys(STEM, cursor=scan.cursor, **bounds))
    assert len(rest) < len(KEYS[5:-5])
    assert sorted({*first, *rest}) == KEYS[5:-5]
    if ordered:
        assert first == KEYS[5:305]


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_kvctl_pages_through_the_longest_keys(serve, connect, durability):
    url = serve(durability=durability).url("local")
    connect(url).put_many(dict.fromkeys(KEYS, b""))
    pages = [kvctl(url, "keys", "--limit", 100)]
    while b"--cursor" in pages[-1].stderr:
        cursor = pages[-1].stderr.split()[-1].decode()
        pages.append(kvctl(url, "keys", "--limit", 100, "--cursor", cursor))
    assert len(pages) > 1
    assert sorted({key for page in pages for key in page.stdout.split()}) == KEYS
