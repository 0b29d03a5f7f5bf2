"""One damaged value of 2,000 is named, and costs no other."""

import json
import random
from pathlib import Path

import pytest

from harness import RkvError, kvctl, program, run, wait_until

OTHERS, SIZE = 1999, 1000
HURT = "key1000-hurt"  # amid the others
MARK, OLDER = b"this value will be damaged", b"an older value " * 40


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(params=[SIZE, 300_000], ids=["in-the-log", "long"])
def damaged(request, serve, connect):
    """A stopped server."""
    server = serve(durability="sync", log_size="4M")
    client = connect(server.url("local"))
    client.put(HURT, OLDER)
    client.fill("key", 1000, SIZE, batch=500)
    client.put(HURT, b"." * 100 + MARK + random.Random(1).randbytes(request.param))
    client.fill("key", OTHERS - 1000, SIZE, first=1000, batch=500)
    server.stop()
    holders = {path: data for path, data in contents(server.data_dir).items() if MARK in data}
    assert holders
    for path, data in holders.items():
        path.write_bytes(data.replace(MARK, MARK.replace(b"d", b"e", 1)))
    return server


def require_only_it_is_damaged(client):
    with pytest.raises(RkvError, match=f"CORRUPT: .*{HURT}"):
        client.get(HURT)
    assert client.hits("key", OTHERS, SIZE) == OTHERS


@pytest.mark.parametrize("way", ["local", "tcp"])
def test_a_get_names_the_key_and_a_put_mends_it(damaged, connect, way):
    client = connect(damaged.start().url(way))
    require_only_it_is_damaged(client)
    assert damaged.stat("disk_damaged_reads") > 0
    client.put(HURT, "mended")
    damaged.kill()
    damaged.start()
    assert client.get(HURT) == b"mended"


def test_warming_goes_on(damaged):
    damaged.start()
    wait_until(lambda: damaged.stats()["warm_state"] in ("done", "failed"), "warming has ended")
    assert damaged.stats()["warm_state"] == "done" and damaged.stat("warm_keys") >= OTHERS


def test_a_dump_has_the_other_keys_and_names_it(damaged):
    done = kvctl(damaged.start().url("local"), "dump")
    assert done.returncode == 2 and HURT.encode() in done.stderr
    keys = {json.loads(line).get("key") for line in done.stdout.splitlines()} - {None}
    assert keys == {f"key{number}" for number in range(OTHERS)}


def test_a_backup_completes_and_marks_it(damaged, serve, connect):
    done = kvctl(damaged.start().url("local"), "backup")
    assert done.returncode == 2, done.stderr
    assert damaged.stat("backup_damaged_keys") == 1
    copy = serve(durability="sync", data_dir=damaged.stats()["backup_path"])
    require_only_it_is_damaged(connect(copy.url("local")))


def test_a_restore_says_that_its_backup_lacks_it(damaged, serve, folder):
    done = kvctl(damaged.start().url("tcp"), "cluster", "backup", folder / "all")
    assert done.returncode == 2 and HURT.encode() in done.stderr
    other = serve()
    done = kvctl(other.url("tcp"), "cluster", "restore", folder / "all")
    assert done.returncode == 2 and b"it lacks keys" in done.stderr
    assert other.stat("keys") == OTHERS


def test_check_names_it(damaged):
    done = run(program("kvserver"), "--check", "--data-dir", damaged.data_dir, check=False)
    assert done.returncode == 1 and HURT in done.stdout + done.stderr


def test_repair_saves_the_others_and_lists_it(damaged, serve, connect):
    before = contents(damaged.data_dir)
    (line,) = run(
        program("kvserver"), "--repair", "--data-dir", damaged.data_dir
    ).stdout.splitlines()
    untouched = contents(damaged.data_dir) == before
    assert untouched
    repaired = Path(f"{damaged.data_dir}.repaired")
    run(program("kvserver"), "--check", "--data-dir", repaired)
    client = connect(serve(durability="sync", data_dir=repaired).url("local"))
    assert client.hits("key", OTHERS, SIZE) == OTHERS
    assert (line, client.get(HURT)) in [(f'lost "{HURT}"', None), (f'doubtful "{HURT}"', OLDER)]
