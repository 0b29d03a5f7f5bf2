"""kvctl with a command on its command line."""

import os
import random
import re
import subprocess

import pytest

from harness import PATIENCE_S, kvctl, program, wait_until

EVERY_BYTE = bytes(range(256))


def test_values_come_back_byte_for_byte(serve, transport):
    url = serve().url(transport)
    for value in (b"", b"line\r\n", b"\xef\xbb\xbf" + EVERY_BYTE, random.randbytes(300_000)):
        assert kvctl(url, "put", "key", stdin=value).returncode == 0
        done = kvctl(url, "get", "key")
        assert (done.returncode, done.stdout) == (0, value)
    assert kvctl(url, "stats", "transport").stdout == f"transport {transport}\n".encode()


def test_a_miss_exits_with_1_and_prints_nothing(ctl):
    for command in ("get", "del", "exists", "stat", "ttl", "persist"):
        assert ctl(command, "absent", status=1) == b""


def test_the_address_comes_from_the_environment_unless_given(ctl, folder):
    def ping(variable, *options):
        return subprocess.run(
            [program("kvctl"), "--timeout", "30s", *options, "ping"],
            env=os.environ | {"RDMAKV_URL": variable},
            capture_output=True,
            timeout=PATIENCE_S,
            check=False,
        )

    nowhere = f"local://{folder}/nobody.sock"
    assert ping(ctl.url).stdout == b"pong\n"
    assert ping(nowhere, "-s", ctl.url).stdout == b"pong\n"
    failed = ping(nowhere)
    assert failed.returncode == 2
    assert b"nobody.sock" in failed.stderr


def test_files_and_ranges(ctl, folder):
    source, copy = folder / "source", folder / "copy"
    source.write_bytes(EVERY_BYTE * 8)
    ctl("put", "key", "--file", source)
    assert ctl("get", "key", "--offset", "1K", "--length=3") == b"\0\1\2"
    assert ctl("get", "key", "--offset", 2046) == b"\xfe\xff"
    assert ctl("get", "key", "--output", copy) == b""
    ctl("get", "absent", "--output", copy, status=1)
    assert copy.read_bytes() == EVERY_BYTE * 8


def test_conditions(ctl):
    ctl("put", "key", "a", "--if-present", status=1)
    first = int(ctl("put", "key", "a", "--if-absent", "--with-version"))
    ctl("put", "key", "b", "--if-absent", status=1)
    assert ctl("get", "key", "--with-version") == b"%d a\n" % first
    assert ctl("get", "key", "--if-changed", first, status=1) == b""
    second = int(ctl("put", "key", "cc", "--if-version", first, "--with-version"))
    assert ctl("get", "key", "--if-changed", first) == b"cc"
    assert ctl("stat", "key") == b"size 2\nversion %d\nttl_ms none\n" % second
    ctl("put", "key", "d", "--if-version", first, status=1)
    ctl("del", "key", "--if-version", first, status=1)
    ctl("del", "key", "--if-version", second)


def test_ttls(ctl):
    hour = 3_600_000
    ctl("put", "key", "a", "--ttl", "2h")
    ctl("put", "key", "b", "--keep-ttl")
    assert hour < int(ctl("ttl", "key")) <= 2 * hour + 1000
    ctl("expire", "key", "1d")
    assert 23 * hour < int(ctl("ttl", "key")) <= 24 * hour + 1000
    ctl("persist", "key")
    assert ctl("ttl", "key") == b"none\n"
    ctl("expire", "key", "1ms")
    wait_until(lambda: kvctl(ctl.url, "exists", "key").returncode == 1, "the key expires")


def test_counters(ctl):
    assert ctl("incr", "n") == b"1\n"
    assert ctl("incr", "n", -11) == b"-10\n"
    assert ctl("decr", "n", 5) == b"-15\n"
    assert ctl("incr", "low", -(2**63)) == b"%d\n" % -(2**63)
    ctl.error("decr", "low")
    assert "64-bit" in ctl.error("incr", "n", 2**63)
    assert ctl("get", "n") == b"-15"


def test_batches_answer_for_each_key(ctl):
    assert ctl("mput", "a", 1, "b", "x y") == b"a ok\nb ok\n"
    assert ctl("mput", "--if-absent", "a", 2, "d", 4, status=1) == b"a unmet\nd ok\n"
    assert ctl("mget", "a", "c", "b", status=1) == b'a ok 1\nc miss\nb ok "x y"\n'
    assert ctl("mexists", "a", "d") == b"a ok\nd ok\n"
    assert ctl("leading", "a", "b", "c", "d") == b"2\n"
    assert ctl("mdel", "a", "c", status=1) == b"a ok\nc miss\n"
    assert ctl("mget", "", "d", status=2) == b'"" error "invalid argument"\nd ok 4\n'
    ctl("flush")
    assert ctl("keys") == b""


def test_listed_keys_cannot_drive_a_terminal(ctl):
    ctl("-e", "put", r"\x1b[2J\x00\xc2\x9b\xe2\x80\xae\xff é", "v")
    assert ctl("keys").decode() == r'"\x1b[2J\x00\xc2\x9b\xe2\x80\xae\xff é"' + "\n"
    assert "\x1b" not in ctl.error("\x1b[2J")


def test_keys_pages_reach_every_key(ctl):
    keys = {f"k{i}" for i in range(3000)}
    ctl("mput", "other", "v", *(word for key in keys for word in (key, "v")))
    assert sorted(ctl("keys", "--prefix", "k").decode().split()) == sorted(keys)
    seen, cursor = set(), ""
    for pages in range(1, 200):  # noqa: B007
        seen.update(ctl("keys", "--prefix=k", "--limit=200", "--cursor", cursor).decode().split())
        if not ctl.stderr:
            break
        cursor = re.search(r"--cursor (\w+)", ctl.stderr)[1]
    assert seen == keys
    assert 1 < pages < 199


def test_scan_is_ordered_and_paged(ctl_for):
    ctl = ctl_for(durability="sync")
    ctl("mput", "b2", 2, "c", 4, "b1", 1, "a", 0, "b3", 3)
    assert ctl("scan", "--prefix", "b", "--limit", 2) == b"b1 1\nb2 2\n"
    assert ctl("scan", "--prefix", "b", "--limit", 2, "--after", "b2") == b"b3 3\n"
    assert ctl("scan", "--from", "b2", "--before", "c", "--keys-only") == b"b2\nb3\n"


def test_scan_without_a_disk_points_to_keys(ctl):
    assert "kvctl keys" in ctl.error("scan")


def test_a_server_starts_from_the_path_that_backup_prints(ctl_for):
    ctl = ctl_for(durability="sync")
    ctl("put", "key", "before")
    path = ctl("backup").decode().rstrip("\n")
    ctl("put", "key", "after")
    assert ctl_for(durability="sync", data_dir=path)("get", "key") == b"before"


def test_stats_has_both_sides(ctl):
    ctl("put", "key", "value")
    stats = dict(line.split(" ", 1) for line in ctl("stats").decode().splitlines())
    assert (stats["transport"], stats["requests_put"], stats["own_reads"]) == ("local", "1", "0")
    assert stats["transport_reason"]
    ctl("stats", "no_such_count", status=1)
    assert ctl("stats", "nope", "keys", "keys", status=1) == b"keys 1\n"
    assert ctl.stderr == "kvctl: there is no stat 'nope'\n"
    ctl("stats", *(letter * 100 for letter in "abcdefgh"), status=1)
    assert "aaa' or 'bbb" in ctl.stderr


def test_two_dashes_end_the_options(ctl):
    ctl("put", "--", "--key", "--value")
    assert ctl("get", "--", "--key") == b"--value"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["set", "k", "v"], "unknown command 'set'"),
        (["put", "k", "two", "words"], "too many arguments"),
        (["put", "k", "v", "--tll", "5s"], "unknown option --tll"),
        (["put", "k", "v", "--ttl", "soon"], "not 'soon'"),
        (["put", "k", "v", "--ttl", "0"], "at least 1 ms"),
        (["put", "k", "v", "--ttl"], "needs its TIME"),
        (["put", "k", "v", "--if-absent", "--if-present"], "only one of"),
        (["put", "k", "--file", "no/such/file"], "no/such/file"),
        (["put", "k" * 4097, "v"], "4096"),
        (["mput", "k", "v", "lonely"], "pairs"),
        (["expire", "k", "0"], "persist"),
        (["expire", "k", "60"], "with a unit"),
        (["put", "k", "v", "--ttl", "60"], "with a unit"),
        (["--timeout", "5000", "del", "k"], "with a unit"),
        (["del", "k", "-s", "local:///elsewhere"], "before the command"),
        (["keys", "--cursor", "xyz"], "cursor"),
        (["-e", "put", "k", r"\q"], "unknown escape"),
    ],
)
def test_bad_usage_names_the_cause_and_changes_nothing(ctl, words, message):
    ctl("put", "k", "old")
    assert message in ctl.error(*words)
    assert ctl("get", "k") == b"old"


def test_a_failed_write_of_the_output_is_an_error(ctl):
    ctl("put", "key", "value")
    with open("/dev/full", "wb") as full:
        command = [program("kvctl"), "-s", ctl.url, "get", "key"]
        done = subprocess.run(
            command, stdout=full, stderr=subprocess.PIPE, timeout=PATIENCE_S, check=False
        )
    assert done.returncode == 2
    assert b"No space left" in done.stderr


def test_every_command_has_help_without_a_server(folder):
    url = f"local://{folder}/nobody.sock"
    names = [line.split()[0] for line in kvctl(url, "help").stdout.decode().splitlines()]
    assert {"put", "get", "dump"} < set(names)
    for name in names:
        assert kvctl(url, name, "--help").stdout.startswith(f"Usage: kvctl {name} ".encode())
