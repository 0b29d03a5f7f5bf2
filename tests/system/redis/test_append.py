"""APPEND to a long value, which shares the chunks that it does not change."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

CHUNK = 131008
MIB = 1 << 20
noise = random.Random(1).randbytes


@pytest.fixture(params=["none", "sync"])
def server(request, serve_resp):
    return serve_resp(durability=request.param)


def test_content_after_many_appends(server, talk):
    say, value = talk(server), noise(65000)
    say("set", "k", value)
    for size in [536, 1, 0, CHUNK - 65537, 1, CHUNK - 1, 0, 3 * CHUNK + 5, 40000]:
        value += (piece := noise(size))
        assert say("append", "k", piece) == len(value)
        assert say("get", "k") == value
    pieces = [noise(997) for _ in range(150)]
    say.pipeline([("append", "k", piece) for piece in pieces])
    assert say("get", "k") == value + b"".join(pieces)


def test_a_transaction_sees_what_it_has_appended(server, talk):
    say, start = talk(server), noise(2 * CHUNK - 2)
    size = len(start)
    say("set", "k", start)
    assert say.transaction(
        ("append", "k", "abc"),
        ("get", "k"),
        ("copy", "k", "copy"),
        ("setrange", "k", size + 1, "X"),
        ("expire", "k", 1000),
        ("setrange", "k", size + 4, "d"),
        ("getrange", "k", size - 1, size + 1),
        ("getrange", "k", size + 1, -1),
        ("append", "copy", "e"),
        ("copy", "k", "edited"),
        ("setrange", "edited", 0, "Y"),
    )[:8] == [size + 3, start + b"abc", 1, size + 3, 1, size + 5, start[-1:] + b"aX", b"Xc\0d"]
    value = start + b"aXc\0d"
    assert say("mget", "k", "copy", "edited") == [value, start + b"abce", b"Y" + value[1:]]
    say.transaction(("rename", "k", "away"), ("append", "away", "f"), ("rename", "away", "k"))
    assert say("get", "k") == value + b"f"
    assert 0 < say("ttl", "k") <= 1000


def test_two_clients_append_to_one_key(server, talk):
    start = noise(2 * CHUNK - 500)
    talk(server)("set", "k", start)

    def append(name):
        say = talk(server)
        pieces = [b"%b%07d" % (name, i) for i in range(100)]
        return [(say("append", "k", piece), piece) for piece in pieces]

    with ThreadPoolExecutor() as pool:
        ours, theirs = pool.map(append, [b"a", b"b"])
    assert talk(server)("get", "k") == start + b"".join(p for _, p in sorted(ours + theirs))


def test_an_append_needs_no_room_for_a_second_copy(serve_resp, talk):
    say, value = talk(serve_resp(memory="16M", when_full="refuse")), noise(10 * MIB)
    assert say("set", "k", value) == "OK"
    assert say.pipeline([("append", "k", "x")] * 500)[-1] == len(value) + 500
    assert say("get", "k") == value + b"x" * 500


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_appends_survive_a_restart(serve_resp, talk, end):
    server, value = serve_resp(durability="sync"), noise(65000)
    talk(server)("set", "k", value)
    for _ in range(2):
        say = talk(server)
        pieces = [noise(size) for size in [300, 300, 100, 0, 20000, MIB, 7, 7]]
        say.pipeline([("append", "k", piece) for piece in pieces])
        say.transaction(("append", "k", "a"), ("expire", "k", 1000), ("append", "k", "b"))
        value += b"".join(pieces) + b"ab"
        getattr(server, end)()
        server.start()
        assert talk(server)("get", "k") == value
        assert 0 < talk(server)("ttl", "k") <= 1000


def test_additions_too_large_for_the_log_together_are_stored(serve_resp, talk):
    server = serve_resp(durability="sync", log_size="16M")
    say, keys, start, piece = talk(server), range(40), noise(70000), noise(32000)
    say.pipeline([("set", key, start) for key in keys])
    assert say.transaction(*[("append", key, piece) for key in keys]) == [102000] * 40
    server.kill()
    assert talk(server.start())("mget", *keys) == [start + piece] * 40


def test_the_disk_gets_only_what_is_added(serve_resp, talk):
    server, start = serve_resp(durability="sync"), noise(MIB)
    say, pieces = talk(server), [noise(100) for _ in range(3000)]
    say("set", "k", start)

    def written():
        lines = Path(f"/proc/{server.pid}/io").read_text().splitlines()
        return server.stat("log_written_bytes"), int(dict(map(str.split, lines))["write_bytes:"])

    before = written()
    for at in range(0, len(pieces), 50):
        say.pipeline([("append", "k", piece) for piece in pieces[at : at + 50]])
    # At worst each append is synced alone, in whole blocks. Rewriting would take over 1 MiB each.
    for then, now in zip(before, written(), strict=True):
        assert now - then < len(pieces) * 32768
    server.kill()
    assert talk(server.start())("get", "k") == start + b"".join(pieces)
