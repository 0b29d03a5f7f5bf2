"""A load gives back what was dumped, as it would be by now, or says what is wrong."""

import bz2
import io
import json
import lzma
import os
import signal
import stat
import subprocess
import tarfile
import time

import pytest

from harness import PATIENCE_S, kvctl, program, wait_until
from harness.process import ROOT

HOUR_MS = 3_600_000


def now_ms():
    return time.time_ns() // 1_000_000


def lines_of(*records):
    return b"".join(json.dumps(record).encode() + b"\n" for record in records)


def fill(ctl, count, **fields):
    records = ({"key": f"k{i:04}", "value": "v" * 500, **fields} for i in range(count))
    ctl("load", stdin=lines_of(*records))


def test_a_dump_of_the_first_release_loads_whole(ctl):
    held = {
        "greeting": b"hello",
        "session": b"token",
        "empty": b"",
        "counter": b"41",
        "-h": b"#",
        "bytes": bytes(range(256)) * 13,
        "k" * 500: b"longest",
        r"\x00\xff": b"\xfb\xff\xfe\0",
        "é \x9b\u202e": '€\t"\\\r\n😀'.encode(),
    }
    assert ctl("load", ROOT / "tests/support/fixtures/format-1-dump/dump.jsonl") == b"loaded 9\n"
    assert {key: ctl("-e", "get", "--", key) for key in held} == held
    assert HOUR_MS < int(ctl("ttl", "session")) <= 2 * HOUR_MS + 1000
    assert ctl("ttl", "greeting") == b"none\n"


def test_a_key_that_expired_since_the_dump_stays_dead(ctl):
    ctl("put", "lasting", "v")
    ctl("put", "brief", "v", "--ttl", "2s")
    dump = ctl("dump")
    assert b"brief" in dump
    wait_until(lambda: kvctl(ctl.url, "exists", "brief").returncode == 1, "the key expires")
    wait_until(lambda: ctl("load", stdin=dump) == b"loaded 1\nexpired 1\n", "it is left out", 5)
    ctl("get", "brief", status=1)


def test_a_ttl_counts_from_the_dump(ctl):
    def ttl_after_loading(**fields):
        ctl("load", stdin=lines_of({"key": "k", "value": "v", **fields}))
        return ctl("ttl", "k")

    earlier, later = now_ms() - 2 * HOUR_MS, now_ms() + 9 * HOUR_MS
    for dumped_at_ms, hours in [(earlier, 1), (None, 3), (later, 3)]:
        left_ms = int(ttl_after_loading(ttl_ms=3 * HOUR_MS, dumped_at_ms=dumped_at_ms))
        assert left_ms == pytest.approx(hours * HOUR_MS, abs=PATIENCE_S * 1000)
    assert ttl_after_loading(dumped_at_ms=earlier) == b"none\n"
    in_seconds = {"key": "k", "value": "v", "ttl_ms": 5, "dumped_at_ms": earlier // 1000}
    assert "Unix time in whole milliseconds" in ctl.error("load", stdin=lines_of(in_seconds))


def test_an_expired_line_still_replaces_what_came_before(ctl):
    expired = {"key": "k", "value": "new", "ttl_ms": 1000, "dumped_at_ms": now_ms() - HOUR_MS}
    ctl("load", stdin=lines_of({"key": "k", "value": "stale"}, expired))
    ctl("get", "k", status=1)
    ctl("put", "k", "mine")
    assert ctl("load", "--if-absent", stdin=lines_of(expired)) == b"loaded 0\nkept 0\nexpired 1\n"
    assert ctl("get", "k") == b"mine"


def test_a_slow_reader_of_the_dump_lengthens_no_life(ctl):
    fill(ctl, 400, ttl_ms=HOUR_MS)
    latest_ms = now_ms() + HOUR_MS
    command = [program("kvctl"), "-s", ctl.url, "dump"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, pipesize=4096) as dump:
        first = dump.stdout.readline()
        time.sleep(1.5)
        records = [json.loads(line) for line in [first, *dump.stdout]]
    assert len(records) == 400
    assert max(record["dumped_at_ms"] + record["ttl_ms"] for record in records) < latest_ms + 750


def test_a_dump_cut_anywhere_fails_to_load(ctl):
    ctl("mput", "a", 1, "b", 2, "c", 3)
    dump = ctl("dump")
    assert [sorted(json.loads(line))[-2:] for line in dump.splitlines()] == [["key", "value"]] * 3
    for size in range(len(dump) - 1):
        error = ctl.error("load", stdin=dump[:size])
        if dump[:size].endswith((b"}", b"\n")):
            assert "the dump is incomplete" in error
    assert ctl("load", stdin=dump[:-1]) == b"loaded 3\n"


def test_missing_lines_are_noticed_unless_they_are_meant(ctl):
    ctl("mput", "a", 1, "b", 2, "c", 3)
    first, middle, last = ctl("dump").splitlines(keepends=True)
    whole = first + middle + last
    assert "2 of its 3 keys. Loaded 2 keys" in ctl.error("load", stdin=first + last)
    assert "2 of its 3 keys" in ctl.error("load", stdin=middle + last)
    assert "incomplete" in ctl.error("load", stdin=first + whole)
    assert "incomplete" in ctl.error("load", "--from-line", 2, stdin=first + middle)
    assert ctl("load", "--from-line", 3, stdin=whole) == b"loaded 1\n"
    assert ctl("load", "--partial", stdin=first + middle) == b"loaded 2\n"
    assert ctl("load", stdin=last + middle + first + whole) == b"loaded 6\n"
    assert ctl("load", stdin=whole + lines_of({"key": "d", "value": "4"})) == b"loaded 4\n"


def test_a_dump_of_no_keys_differs_from_no_dump(ctl):
    assert ctl("load", stdin=ctl("dump")) == b"loaded 0\n"
    for nothing in (b"", b"\r\n"):
        assert "standard input is empty" in ctl.error("load", stdin=nothing)
    assert ctl("load", "--partial") == b"loaded 0\n"


def test_a_load_fails_when_the_dumped_server_dies(ctl_for):
    old, new = ctl_for(), ctl_for()
    fill(old, 5000)
    command = [program("kvctl"), "-s", old.server.url("tcp"), "--timeout", "2s", "dump"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as dump:
        written = dump.stdout.readline()
        old.server.kill()
        written += dump.stdout.read()
    assert dump.returncode == 2
    error = new.error("load", stdin=written)
    assert "the dump is incomplete" in error
    assert f"Loaded {len(written.splitlines())} keys" in error


def test_a_dump_to_dev_stdout_is_only_the_dump(ctl):
    ctl("put", "a", 1)
    assert ctl("dump", "/dev/stdout") == ctl("dump")


def test_a_later_format_is_named(ctl):
    later = {"key": "a", "value": "1", "novelty": 1, "dump_format": 3}
    assert "upgrade kvctl" in ctl.error("load", stdin=lines_of(later))


def tar_of(data):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        member = tarfile.TarInfo("dump.jsonl")
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


def test_other_files_are_named_for_what_they_are(ctl):
    good = lines_of({"key": "a", "value": "1"})
    for text, cause in [
        (b"REDIS0010\xfa\tredis-ver\x067.0.15\xfa\nredis-bits\xc0@", "RDB file"),
        (b"*2\r\n$6\r\nSELECT\r\n$1\r\n0\r\n", "redis-cli --pipe"),
        (bz2.compress(good), "bzip2"),
        (lzma.compress(good), "xz"),
        (tar_of(good), "tar archive"),
        (good.decode().encode("utf-32"), "UTF-32"),
        (good.decode().encode("utf-16-be"), "UTF-16"),
        (b"\x7fELF\2\1\1\0\r\0", "binary data"),
    ]:
        error = ctl.error("load", stdin=text)
        assert cause in error
        assert "Nothing was loaded" in error


def test_a_backup_is_told_from_a_dump(ctl_for):
    ctl = ctl_for(durability="sync")
    backup = ctl("backup").decode().rstrip("\n")
    assert "--data-dir" in ctl.error("load", backup)
    assert "--data-dir" in ctl.error("load", f"{backup}/index/0.mdb")


@pytest.mark.parametrize("words", [["dump"], ["get", "key", "--output"]], ids=["dump", "get"])
def test_only_the_owner_may_read_a_file_of_values(ctl, folder, words):
    ctl("put", "key", "secret")
    new, old = folder / "new", folder / "old"
    old.touch()
    old.chmod(0o666)
    for path in (new, old):
        command = [program("kvctl"), "-s", ctl.url, *words, path]
        subprocess.run(command, umask=0, timeout=PATIENCE_S, check=True)
        assert b"secret" in path.read_bytes()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_an_interrupted_dump_leaves_no_file(ctl, folder, cleanup):
    out = folder / "out"
    out.mkdir()
    command = [program("kvctl"), "-s", ctl.url, "--timeout", "2m"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as dump:
        cleanup.callback(dump.kill)
        dump.stdin.write(b"ping\n")
        assert dump.stdout.readline() == b"ok pong\n"
        ctl.server.freeze()
        dump.stdin.write(f"dump {out}/dump\n".encode())
        (draft,) = wait_until(lambda: list(out.iterdir()), "the dump begins")
        assert stat.S_IMODE(draft.stat().st_mode) == 0o600
        dump.terminate()
    assert dump.returncode == -signal.SIGTERM
    assert os.listdir(out) == []


@pytest.mark.parametrize("name", ["/dev/fd/2", "/proc/self/fd/2", "/dev/stderr"])
def test_output_to_a_descriptor_s_name_keeps_what_the_file_held(serve, folder, name):
    url = serve().url("local")
    kvctl(url, "put", "key", "value")
    (folder / "file").write_text("kept ")
    with (folder / "file").open("a") as file:
        command = [program("kvctl"), "-s", url, "get", "key", "--output", name]
        subprocess.run(command, stderr=file, check=True, timeout=PATIENCE_S)
    assert (folder / "file").read_text() == "kept value"
