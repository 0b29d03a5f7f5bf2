"""kvctl import of RDB files. rdb/README.md says which servers made them."""

import gzip
import struct
import subprocess
from pathlib import Path

import pytest
from rdb_sample import HELD, SETTINGS, put_all
from sources import contents, differences

from harness import PATIENCE_S

FIXTURES = Path(__file__).parent / "rdb"
DATABASES = (0, 3, 15)
COMMON = {"a list": 1, "a set": 3, "a sorted set": 2, "a stream": 1}
FIELD_TTLS = {"a hash whose fields have their own TTLs": 2}
OTHER = "a module's type or an array"
REFUSED = {
    "redis-6.2": COMMON,
    "redis-7.0": COMMON,
    "redis-7.2": COMMON,
    "redis-7.4": COMMON | FIELD_TTLS,
    "redis-8.6": COMMON | FIELD_TTLS | {OTHER: 1},
    "redis-8.8": COMMON | FIELD_TTLS | {OTHER: 2},
    "valkey-9.1": COMMON | FIELD_TTLS,
}


def rdb(body, version=b"REDIS0009"):
    """A file with no checksum, as `rdbchecksum no` saves it."""
    return version + body + b"\xff" + bytes(8)


def text(data):
    assert len(data) < 1 << 14
    return struct.pack(">H", 0x4000 | len(data)) + data


def string(key, value):
    return b"\0" + text(key) + text(value)


def test_every_fixture_is_tested():
    assert {path.stem for path in FIXTURES.glob("*.rdb")} == set(REFUSED)


@pytest.mark.parametrize("name", REFUSED)
def test_files_of_real_servers(target, name):
    path = FIXTURES / f"{name}.rdb"
    said = target.refuses(path)
    for reason, count in REFUSED[name].items():
        assert f"  {reason}: {count}\n" in said
    assert "    db 0  stream\n" in said
    assert "--skip-unsupported" in said and "Nothing was imported" in said
    assert not contents(target.talk, DATABASES)

    counts = target.imports(path, "--skip-unsupported")
    assert counts == {"imported": len(HELD), "expired": 1, "skipped": sum(REFUSED[name].values())}
    assert not differences(contents(target.talk, DATABASES), HELD)
    assert ("libraries of functions" in target.said) == (not name.startswith("redis-6"))


def test_a_fresh_file_reaches_a_disk_and_may_be_imported_again(target_for, real_redis):
    source = real_redis(maxmemory_policy="allkeys-lru", rdbcompression="no", **SETTINGS)
    put_all(source.talk, HELD)
    target = target_for(durability="sync")
    target.talk("set", "hash:table", "of another type")
    target.talk("set", "own", "stays")
    for _ in range(2):
        assert target.imports(source.save()) == {"imported": len(HELD)}
    target.restart()
    assert not differences(contents(target.talk, DATABASES), HELD | {(0, b"own"): (b"stays", -1)})


def test_what_redis_cli_writes_to_a_pipe(target, real_redis):
    source = real_redis(repl_diskless_sync_delay=0)
    source.talk("set", "key", "value")
    fetch = ["redis-cli", "-p", str(source.port), "--rdb", "-"]
    stream = subprocess.run(fetch, capture_output=True, timeout=PATIENCE_S, check=True).stdout
    assert target.imports("-", stdin=stream) == {"imported": 1}
    assert target.talk("get", "key") == b"value"


def test_damage_is_found_before_anything_is_written(target, folder):
    whole, path = (FIXTURES / "redis-7.0.rdb").read_bytes(), folder / "bad.rdb"
    at = whole.index(b"in another database")
    files = {
        "checksum does not match": whole[:at] + b"I" + whole[at + 1 :],
        f"cut short after {len(whole) - 1} bytes": whole[:-1],
        "cut short after 700 bytes": whole[:700],
        "append-only file": whole + b"*1\r\n$5\r\nMULTI\r\n",
        "files that were joined": whole + whole,
        "unknown type 99": rdb(string(b"a", b"b") + b"\x63" + text(b"key")),
        "a field twice": rdb(b"\4" + text(b"h") + b"\2" + (text(b"f") + text(b"v")) * 2),
        "do not add up": rdb(b"\x10" + text(b"h") + text(b"\x0a\0\0\0\1\0\x81a\2\xff")),
        "does not unpack": rdb(b"\0" + text(b"k") + b"\xc3\3\x40\x80\xe0\x77\x09"),
        "impossible lengths": rdb(b"\0" + text(b"k") + b"\xc3\1\x80\x10\0\0\0x"),
        "passes 1 MiB": rdb(b"\xf2\0\x40\x80" + text(bytes(9000)) * 128, b"REDIS0015"),
        "template that is missing": rdb(b"\x20" + text(b"h") + b"\5", b"REDIS0015"),
        "cut short after 32 bytes": rdb(b"\0" + text(b"k") + b"\x81" + b"\x7f" * 8 + b"v"),
    }
    for cause, content in files.items():
        path.write_bytes(content)
        said = target.refuses(path, "--skip-unsupported")
        assert cause in said and "bad.rdb" in said and "Nothing was imported" in said
    assert not contents(target.talk, DATABASES)


def test_a_pipe_that_breaks_off_says_what_it_left(target):
    keys = b"".join(string(b"key%d" % i, b"v") for i in range(3000))
    said = target.refuses("-", stdin=rdb(keys)[:-20])
    assert "standard input: it is cut short" in said and "The keys copied so far stay" in said


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"", "is empty"),
        (gzip.compress(rdb(b""), mtime=0), "gzip -dc"),
        (b'{"key":"a","value":"b","dump_format":2}\n', "kvctl load"),
        (b"*2\r\n$6\r\nSELECT\r\n$1\r\n0\r\n", "start Redis on it"),
        (b"file appendonly.aof.1.base.rdb seq 1 type b\n", "start Redis on it"),
        (b"REDIS is fun", "no RDB file"),
    ],
    ids=["empty", "gzip", "dump", "aof", "manifest", "text"],
)
def test_other_files_are_named(target, content, advice):
    assert advice in target.refuses("-", stdin=content)


def test_mistakes_on_the_command_line(target, folder):
    assert "is a folder" in target.refuses(folder)
    assert "No such file" in target.refuses(folder / "absent.rdb")
    assert "begins with redis://" in target.refuses("localhost:6379")
    assert "--follow needs a running server" in target.refuses("-", "--follow")
    assert "--delete needs a running server" in target.refuses("-", "--delete")


def test_the_base_of_an_append_only_file_gets_a_warning(target):
    target.imports("-", stdin=rdb(b"\xfa" + text(b"aof-base") + b"\xc0\1" + string(b"a", b"b")))
    assert "lacks the writes in the .incr.aof files" in target.said


def test_keys_that_cannot_be_held_are_listed(target_for, folder):
    target, path = target_for(memory="4M"), folder / "keys.rdb"
    odd = string(b"", b"v") + string(b"k" * 4097, b"v") + string(b"\xff\xf8rkvns\xfe\x1b[2J", b"v")
    long = b"\0" + text(b"long") + b"\x80" + struct.pack(">I", 5 << 20) + bytes(5 << 20)
    name = b"\x80" + struct.pack(">I", 65537) + bytes(65537)
    wide = b"\4" + text(b"wide") + b"\1" + name + text(b"v")
    elsewhere = b"\xfe\1" + string(b"n" * 4085, b"v") + b"\xfe\x10" + string(b"high", b"v")
    path.write_bytes(rdb(string(b"k" * 4096, b"fits") + odd + long + wide + elsewhere))
    said = target.refuses(path)
    reasons = ["empty key", "over 4,096 bytes", "mark namespaces", "too long for the server"]
    for reason in [*reasons, "name is over 64 KiB", "over 4,084 bytes", "database above 15"]:
        assert reason in said
    assert "\x1b" not in said and "... (4097 bytes)" in said
    assert target.imports(path, "--skip-unsupported") == {"imported": 1, "skipped": 7}
    assert contents(target.talk, (0, 1)) == {(0, b"k" * 4096): (b"fits", -1)}


def test_one_database_goes_to_a_namespace(target):
    content = rdb(string(b"zero", b"0") + b"\xfe\x14" + string(b"twenty", b"20"))
    assert target.kvctl("namespace", "create", "shop", "--memory", "2M").returncode == 0
    target.url += "?namespace=shop"
    assert "see --db" in target.refuses("-", stdin=content)
    assert target.kvctl("flush").returncode == 0
    assert target.imports("-", "--db", 20, stdin=content) == {"imported": 1}
    assert "other databases, which were left out: 1" in target.said
    assert target.kvctl("keys").stdout == b"twenty\n"
    assert not contents(target.talk)


def test_rare_encodings(target):
    """No server at hand writes these, so they are spelled out from the format."""
    module_items = b"\1\5\2\6\3" + bytes(4) + b"\4" + bytes(8) + b"\5" + text(b"s") + b"\0"
    body = b"\xf7\x81" + bytes(8) + module_items + b"\xf4\1\2\3"
    body += b"\xfd" + struct.pack("<i", 2**31 - 1) + b"\xf3\1meta" + module_items
    body += string(b"seconds", b"v") + b"\4" + text(b"no fields") + b"\0"
    body += b"\3" + text(b"scores") + b"\2" + text(b"a") + b"\x031.5" + text(b"b") + b"\xfe"
    body += b"\xfc" + bytes(8) + b"\1" + text(b"expired list") + b"\1" + text(b"a")
    target.talk("set", "expired list", "stays")
    counts = target.imports("-", "--skip-unsupported", stdin=rdb(body, b"REDIS0013"))
    assert target.talk("getdel", "expired list") == b"stays"
    assert counts == {"imported": 1, "expired": 1, "skipped": 1}
    assert not differences(contents(target.talk), {(0, b"seconds"): (b"v", (2**31 - 1) * 1000)})


def test_hashes_that_share_a_template(target):
    """Redis 8.10 writes these. They too are spelled out from the format."""
    body = b"\xf2\7\2" + text(b"a") + text(b"b")
    body += b"\x20" + text(b"strings") + b"\7" + text(b"x") + b"\xc0\5"
    body += b"\x1e" + text(b"listpack") + text(b"\x0e\0\0\0\3\0\7\1\x81y\2\6\1\xff")
    assert target.imports("-", stdin=rdb(body, b"REDIS0015")) == {"imported": 2}
    assert contents(target.talk) == {
        (0, b"strings"): ({b"a": b"x", b"b": b"5"}, -1),
        (0, b"listpack"): ({b"a": b"y", b"b": b"6"}, -1),
    }


@pytest.mark.parametrize("selection", [b"", b"\xfe\3"], ids=["db0", "db3"])
def test_a_cache_that_evicts_what_was_imported_is_an_error(target_for, selection):
    content = rdb(selection + b"".join(string(b"key%d" % i, bytes(8000)) for i in range(1000)))
    assert "has evicted" in target_for(memory="4M").refuses("-", stdin=content)
