"""Directories of format 1 open whole, however often their migration is cut short."""

import itertools
import re
import shutil
import time
from pathlib import Path

import pytest

from harness import Kind, Status, free_port, program, run

FIXTURES = Path(__file__).parents[2] / "support/fixtures"
YEAR_2100_MS = 4102444800000
WORD = (1 << 64) - 1


def seeded(size, seed):
    """As rkv_fill() in tests/unit/storage/rig.c."""
    value = bytearray()
    while len(value) < size:
        word = seed = seed + 0x9E3779B97F4A7C15 & WORD
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & WORD
        word = (word ^ word >> 27) * 0x94D049BB133111EB & WORD
        value += (word ^ word >> 31).to_bytes(8, "little")
    return bytes(value[:size])


def pattern(size):
    """As rkv_pattern() in tests/support/fixtures/contents.h."""
    return bytes((size + at) % 251 for at in range(size))


# Each key's value, version and expiry, or None if it is gone.
CONTENTS = {
    "format-1": {
        "folded": (seeded(100, 1), 0xD226202BE374941, 0),
        "empty": (b"", 0xD226202BE374942, 0),
        "pieces": (seeded(5000, 2), 0xD226202BE374943, 0),
        "blob": (seeded(65537, 3), 0xD226202BE374944, 0),
        "expiring": (seeded(10, 4), 0xD226202BE374945, YEAR_2100_MS),
        "retimed": (seeded(10, 5), 0xD226202BE374949, YEAR_2100_MS + 1),
        "overwritten": (seeded(20, 8), 0xD226202BE37494B, 0),
        "logged": (seeded(5000, 9), 0xD226202BE37494C, 0),
        "deleted": None,
    },
    "format-1-long-log": {
        "long": (pattern(65537), 0xD28C10FC8BFF6A7, YEAR_2100_MS),
        "whole": (pattern(65536), 0xD28C10FC8BFF6A8, 0),
        "cut": (pattern(50000), 0xD28C10FC8BFF6A9, 0),
        "first": (pattern(10), 0xD28C10FC8BFF6AA, 0),
        "second": (pattern(20), 0xD28C10FC8BFF6AB, 0),
        "flushed": None,
    },
    "format-1-stopped": {
        "{a}short": (pattern(100), 0xD28C087258CF775, YEAR_2100_MS),
        "{a}blocks": (pattern(263144), 0xD28C087258CF776, 0),
    },
}


def server_on(serve, name):
    server = serve(start=False, durability="sync", memory="8M", log_size="1M", threads=1)
    shutil.copytree(FIXTURES / name, server.data_dir)
    if name == "format-1-stopped":
        ours = f"{server.host}:{server.port} slots 0-99 5000 8192-16383"
        server.options["shards"] = f"{ours}, {server.host}:{free_port()} slots 100-4999 5001-8191"
    return server


def require_whole(client, name):
    for key, expected in CONTENTS[name].items():
        found = client.op(Kind.GET, key)
        assert found.status == (Status.OK if expected else Status.NOT_FOUND), key
        if expected:
            value, version, expiry_ms = expected
            assert (found.value, found.version) == (value, version), key
            left_ms = expiry_ms and pytest.approx(expiry_ms - 1000 * time.time(), abs=600_000)
            assert found.ttl_ms == left_ms, key


def require_format_2(directory):
    names = {path.name for path in directory.iterdir()}
    assert {"MANIFEST", "index", "segments"} <= names and not {"data.mdb", "log", "blobs"} & names


@pytest.mark.parametrize("name", CONTENTS)
def test_a_directory_of_format_1_is_migrated_once(serve, connect, name):
    server = server_on(serve, name).start()
    client = connect(server.url("tcp") + "/alone")
    require_whole(client, name)
    assert re.search(r"migrating .*: \d\d%", server.log)
    written = client.op(Kind.PUT, "{a}new", "value")
    assert written.version > max(each[1] for each in CONTENTS[name].values() if each)
    server.kill()
    assert "migrating" not in server.start().log
    require_whole(client, name)
    assert client.get("{a}new") == b"value"
    server.stop()
    require_format_2(server.data_dir)
    run(program("kvserver"), "--check", "--data-dir", server.data_dir)


def is_killed_while_starting(server, calls, number):
    """Its end comes as one of its threads makes one of these calls for the `number`th time."""
    server.prefix = ["strace", "--daemonize", "--follow-forks", "-o", "/dev/null"]
    server.prefix += [f"--trace={calls}", f"--inject={calls}:signal=KILL:when={number}"]
    try:
        server.start()
    except AssertionError as ending:
        assert "the server ended with -9" in str(ending)
        return True
    finally:
        server.prefix = []
    server.process.kill()
    server.process.wait()
    server.process = None
    return False


@pytest.mark.parametrize("calls", ["fsync", "fdatasync", "/^rename", "/^unlink"])
@pytest.mark.parametrize("name", ["format-1", "format-1-long-log"])
def test_a_migration_that_is_killed_at_any_step_loses_nothing(serve, connect, name, calls):
    for number in itertools.count(1):
        server = server_on(serve, name)
        killed = is_killed_while_starting(server, calls, number)
        client = connect(server.start().url("tcp"))
        require_whole(client, name)
        client.close()
        server.stop()
        require_format_2(server.data_dir)
        if not killed:
            break
    assert number > 1, "the migration makes no such call"


def test_files_that_only_share_a_name_with_the_old_ones_stay(serve):
    server = server_on(serve, "format-1").start()
    server.stop()
    (server.data_dir / "log").write_text("an operator's")
    server.start()
    assert (server.data_dir / "log").read_text() == "an operator's"


def test_the_record_of_slots_gains_a_checksum(serve):
    server = server_on(serve, "format-1-stopped").start()
    server.stop()
    record = server.data_dir / "SLOTS"
    record.write_text(record.read_text().replace("5000", "5001", 1))
    check = [program("kvserver"), "--check", "--data-dir", server.data_dir]
    assert "SLOTS is damaged" in run(*check, check=False).stderr
    assert "SLOTS is damaged" in server.fail_to_start()
    record.unlink()
    server.start().stop()
    run(*check)
