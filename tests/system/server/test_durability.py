"""What a server with a disk promises. The power is cut in tests/unit/storage and tests/stress."""

import os
import shutil
import time
from pathlib import Path

import pytest

from harness import Flag, Kind, RkvError, Status, kvctl, program, run, wait_until, wire

MIB = 1 << 20
LONG = 300_000


@pytest.fixture(params=["async", "sync"])
def durability(request):
    return request.param


def warmed(server):
    wait_until(lambda: server.stats()["warm_state"] == "done", "the arena is warm")


def check(server):
    return run(program("kvserver"), "--check", "--data-dir", server.data_dir, check=False)


def disk_bytes(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))


@pytest.mark.parametrize("io_uring", ["auto", "off"])
def test_every_kind_of_write_survives_a_kill(serve, connect, transport, io_uring):
    server = serve(durability="sync", io_uring=io_uring)
    client = connect(server.url(transport))
    client.fill("flushed", 50, 64)
    client.flush()
    client.fill("small", 500, 64)
    client.fill("long", 3, LONG)
    assert client.erase("small", 100) == 100
    assert client.op(Kind.INCREMENT, "counter", delta=41).counter == 41
    retimed = client.op(Kind.EXPIRE, "long0", ttl_ms=3_600_000)
    server.kill()
    server.start()
    assert client.hits("flushed", 50, 64) == 0
    assert client.hits("small", 100, 64) == 0
    assert client.hits("small", 400, 64, first=100) == 400
    assert client.hits("long", 3, LONG) == 3
    assert client.op(Kind.INCREMENT, "counter", delta=1).counter == 42
    found = client.op(Kind.EXISTS, "long0")
    assert found.version == retimed.version and 0 < found.ttl_ms <= 3_600_000


def test_sync_is_the_default_and_the_directory_is_made_and_locked(serve, connect, folder):
    environment = ["env", f"XDG_DATA_HOME={folder}/share"]
    server = serve(prefix=environment, durability=None, data_dir=None)
    directory = folder / "share" / "rdmakv" / str(server.port)
    assert server.stats()["durability"] == "sync" and str(directory) in server.log
    connect(server.url("local")).put("key", "value")
    assert "is locked" in serve(start=False, durability="sync", data_dir=directory).fail_to_start()
    assert connect(server.url("local")).get("key") == b"value"


def test_none_makes_no_files(serve, connect, folder):
    server = serve(prefix=["env", f"XDG_DATA_HOME={folder}/share"], data_dir=folder / "unused")
    connect(server.url("local")).fill("key", 100, 64)
    server.stop()
    assert not (folder / "share").exists() and not (folder / "unused").exists()


def test_async_loses_only_a_tail_in_a_crash_and_nothing_on_sigterm(serve, connect):
    server = serve(durability="async")
    client = connect(server.url("local"))
    client.fill("stopped", 5000, 64)
    server.stop()
    server.start()
    assert client.hits("stopped", 5000, 64) == 5000
    client.fill("killed", 20000, 64)
    server.kill()
    server.start()
    kept = client.hits("killed", 20000, 64)
    assert client.hits("killed", 20001 - kept, 64, first=kept) == 0
    assert client.hits("stopped", 5000, 64) == 5000


def test_versions_never_repeat_across_restarts(serve, connect, durability):
    server = serve(durability=durability)
    client = connect(server.url("local"))
    versions = []
    for end in (server.kill, server.stop, server.kill, server.kill):
        client.ping()
        versions += [client.op(Kind.PUT, "key", "same").version for _ in range(3)]
        end()
        server.start()
        client.get("key")
    assert versions == sorted(set(versions))


def test_ten_times_the_arena_reads_back_whole(serve, connect, transport):
    server = serve(durability="sync", memory="4M")
    client = connect(server.url(transport))
    small, long = (24 * MIB // 8000, 8000), (16 * MIB // LONG + 1, LONG)
    client.fill("small", *small)
    client.fill("long", *long, batch=4)
    assert server.stat("evictions") > 0 and server.stat("keys") < small[0] / 4
    assert client.hits("small", *small) == small[0]
    assert client.hits("long", *long, batch=4) == long[0]
    assert client.hits("absent", 500, 1) == 0


def test_the_map_grows_by_itself(serve, connect):
    def mapped_bytes():
        lines = Path(f"/proc/{server.pid}/maps").read_text().splitlines()
        start, end = next(line for line in lines if line.endswith("/0.mdb")).split()[0].split("-")
        return int(end, 16) - int(start, 16)

    server = serve(durability="async", memory="4M", log_size="1M")
    client = connect(server.url("local"))
    at_first = mapped_bytes()
    count = 2 * at_first // 250
    client.fill("key", count, 250, batch=500)
    assert mapped_bytes() > at_first and client.hits("key", count, 250, batch=500) == count


@pytest.mark.parametrize("io_uring", ["auto", "off"])
def test_no_worker_makes_a_call_that_waits_for_the_disk(serve, connect, folder, io_uring):
    # LeakSanitizer cannot work under a tracer.
    trace = ["env", "ASAN_OPTIONS=detect_leaks=0", "strace", "--daemonize", "--follow-forks"]
    trace += ["--decode-fds=path", "--trace=%file,%desc", "-o", str(folder / "trace")]
    server = serve(prefix=trace, durability="sync", memory="4M", log_size="1M", io_uring=io_uring)
    tasks = Path(f"/proc/{server.pid}/task").iterdir()
    workers = {task.name for task in tasks if (task / "comm").read_text().startswith("worker-")}
    client = connect(server.url("local"))
    client.fill("long", 4, LONG)
    client.fill("small", 100, 30_000)
    assert client.hits("long", 4, LONG) + client.hits("small", 100, 30_000) == 104
    assert client.erase("long", 4) == 4 and server.stat("disk_loads") > 0
    for command in (["scan"], ["backup"], ["flush"]):
        assert kvctl(server.url("local"), *command).returncode == 0
    server.stop()
    lines = (folder / "trace").read_text().splitlines()
    touching = {line.split()[0] for line in lines if f"<{server.data_dir}" in line}
    assert len(workers) == 2 and len(touching) > 2 and not workers & touching


def test_long_puts_that_arrive_together_stay_within_the_disk_budget(serve):
    server = serve(durability="sync", memory="64M", disk_budget="8M")
    load = ["--workload", "put", "--clients", 8, "--keys", 1000, "--ops", 8, "--value-size", "3M"]
    run(program("kvbench"), "-s", server.url("local"), *load, "--no-load", check=False)
    assert 3 * MIB <= server.stat("disk_used_bytes") <= 8 * MIB


def test_a_cold_key_comes_back_and_is_then_read_one_sidedly(serve, connect, one_sided):
    server = serve(durability="sync", memory="4M")
    client = connect(server.url(one_sided))
    client.fill("cold", 20, 1000)
    client.fill("cold-long", 1, LONG)
    client.fill("filler", 400, 20_000)
    for asked in (21, 0):
        before = server.stat("requests_get")
        assert client.hits("cold", 20, 1000) + client.hits("cold-long", 1, LONG) == 21
        assert server.stat("requests_get") - before == asked


def test_writes_see_keys_that_are_only_on_disk(serve, connect, durability):
    server = serve(durability=durability, memory="4M")
    client = connect(server.url("local"))
    versions = {key: client.op(Kind.PUT, key, "7", ttl_ms=3_600_000).version for key in "abcdef"}
    client.fill("long", 1, LONG)
    client.fill("filler", 400, 20_000)
    loads = server.stat("disk_loads")
    assert client.op(Kind.PUT, "a", "x", flags=Flag.IF_ABSENT).status == Status.CONDITION_FAILED
    assert client.op(Kind.PUT, "b", "x", flags=Flag.IF_VERSION, version=versions["b"]).status == 0
    assert client.op(Kind.INCREMENT, "c", delta=1).counter == 8
    assert client.delete("d") and client.get("d") is None
    assert client.op(Kind.PUT, "e", "x", flags=Flag.KEEP_TTL).status == Status.OK
    assert client.op(Kind.EXPIRE, "f").status == Status.OK
    assert client.op(Kind.EXPIRE, "long0", ttl_ms=60_000).status == Status.OK
    assert server.stat("disk_loads") - loads >= 7
    assert [client.op(Kind.EXISTS, key).ttl_ms > 0 for key in "cef"] == [True, True, False]
    assert 0 < client.op(Kind.EXISTS, "long0").ttl_ms <= 60_000
    assert client.hits("long", 1, LONG) == 1


def test_a_restart_warms_the_arena_until_misses_too_need_no_server(serve, connect, one_sided):
    server = serve(durability="sync")
    client = connect(server.url(one_sided))
    client.fill("small", 5000, 64, batch=1000)
    client.fill("long", 3, LONG)
    server.stop()
    server.start()
    warmed(server)
    assert "warming the arena" in server.log and "warmed 5003 keys" in server.log
    client.ping()
    server.freeze()
    assert client.hits("small", 5000, 64) + client.hits("long", 3, LONG) == 5003
    assert client.hits("absent", 200, 1) == 0


def test_writes_during_warming_are_not_undone_by_it(serve, connect):
    server = serve(durability="async", memory="64M")
    client = connect(server.url("local"))
    client.fill("key", 60_000, 64, batch=1000)
    server.stop()
    server.start()
    client.ping()
    assert client.erase("key", 3000, first=57_000) == 3000
    client.fill("key", 3000, 64, first=54_000, seed=1)
    warmed(server)
    assert client.hits("key", 3000, 64, first=57_000) == 0
    assert client.hits("key", 3000, 64, first=54_000, seed=1) == 3000
    assert client.hits("key", 54_000, 64, batch=1000) == 54_000


def test_a_smaller_arena_warms_in_part_and_still_finds_every_key(serve, connect):
    server = serve(durability="sync")
    client = connect(server.url("local"))
    client.fill("key", 3000, 2000)
    server.stop()
    server.options["memory"] = "4M"
    server.start()
    warmed(server)
    assert 0 < server.stat("keys") < 3000 and server.stat("evictions") == 0
    assert client.hits("key", 3000, 2000) == 3000


def test_a_ttl_runs_on_while_the_server_is_down(serve, connect, durability):
    server = serve(durability=durability)
    client = connect(server.url("local"))
    client.put("lasting", "value", ttl_ms=3_600_000)
    client.put("brief", "old")
    client.put("brief", "new", ttl_ms=300)
    server.stop()
    time.sleep(0.4)
    server.start()
    assert client.get("brief") is None
    assert 0 < client.op(Kind.GET, "lasting").ttl_ms <= 3_600_000 - 399


def test_a_scan_sees_each_write_as_soon_as_it_is_acknowledged(serve, connect, durability):
    server = serve(durability=durability, memory="4M")
    client = connect(server.url("local"))
    client.fill("scan", 10, 8)
    client.fill("filler", 400, 20_000)
    expected = {f"scan{number}" for number in range(10)}
    for number in range(10):
        client.put(f"scan{number}+", "new")
        client.delete(f"scan{number}")
        expected ^= {f"scan{number}", f"scan{number}+"}
        listed = kvctl(server.url("local"), "scan", "--prefix", "scan").stdout.decode()
        assert [line.split()[0] for line in listed.splitlines()] == sorted(expected)


def test_one_bad_request_does_not_fail_the_others_in_its_group(serve, connect):
    server = serve(durability="sync")
    requests = [
        (wire.frame(wire.PUT, b"first", b"text", size=4, id=0), Status.OK),
        (wire.frame(wire.PUT, b"k" * 4097, b"v", size=1, id=1), Status.INVALID),
        (wire.frame(wire.ADD, b"first", number=1, id=2), Status.NOT_A_NUMBER),
        (wire.frame(wire.PUT, b"first", flags=Flag.IF_ABSENT, id=3), Status.CONDITION_FAILED),
        (wire.frame(wire.PUT, b"huge", size=1 << 31, id=4), Status.TOO_LARGE),
        (wire.frame(wire.PUT, b"wraps", b"v", size=(1 << 32) + 1, id=5), Status.TOO_LARGE),
        (wire.frame(wire.PUT, b"last", b"v", size=1, id=6), Status.OK),
    ]
    with server.raw() as connection:
        connection.socket.sendall(b"".join(frame for frame, _ in requests))
        replies = [connection.receive() for _ in requests]
    assert [reply.status for reply in sorted(replies, key=lambda reply: reply.id)] == [
        status for _, status in requests
    ]
    server.kill()
    client = connect(server.start().url("local"))
    assert (client.get("first"), client.get("last")) == (b"text", b"v")


def test_a_backup_under_load_holds_all_that_was_acknowledged_before_it(serve, connect, folder):
    server = serve(durability="sync", backup_dir=folder / "copies")
    client, busy = connect(server.url("local")), connect(server.url("local"))
    client.fill("small", 2000, 64)
    client.fill("long", 2, LONG)
    busy.flood("busy", 200, 500)
    path = kvctl(server.url("local"), "backup").stdout.decode().strip()
    busy.rest()
    assert os.path.dirname(path) == str(folder / "copies")
    client.flush()
    with server.raw() as connection:
        connection.socket.sendall(wire.frame(wire.BACKUP, data=bytes(folder / "chosen")))
        assert connection.receive().status == Status.PROTOCOL
    assert not (folder / "chosen").exists()
    restored = connect(serve(durability="sync", data_dir=path).url("local"))
    assert restored.hits("small", 2000, 64) + restored.hits("long", 2, LONG) == 2002


def damage_index(server):
    """Returns the files that it has changed."""
    trees = server.data_dir.glob("index/*.mdb")
    files = [file for file in trees if b"will be damaged" in file.read_bytes()]
    for file in files:
        file.write_bytes(file.read_bytes().replace(b"will be damaged", b"will be DAMAGED"))
    return files


def test_damage_is_named_by_check_and_by_a_get_and_never_served(serve, connect):
    server = serve(durability="sync")
    client = connect(server.url("local"))
    client.put("hurt", "a value that will be damaged")
    client.put("whole", "a value that stays")
    assert "is locked" in check(server).stderr
    server.stop()
    assert check(server).returncode == 0
    (file,) = damage_index(server)
    checked = check(server)
    assert checked.returncode == 1 and f"{file} is damaged at offset" in checked.stderr
    server.start()
    with pytest.raises(RkvError, match=f"CORRUPT: .*{file} is damaged at offset"):
        client.get("hurt")
    assert client.get("whole") == b"a value that stays"
    client.put("hurt", "mended")
    assert client.get("hurt") == b"mended"


def test_a_key_whose_value_is_damaged_or_lost_can_be_deleted_or_replaced(serve, connect):
    server = serve(durability="sync")
    client = connect(server.url("local"))
    client.put("deleted", "a value that will be damaged")
    client.put("replaced", "a value that will be damaged")
    client.fill("long", 1, LONG)
    server.stop()
    assert damage_index(server)
    for segment in server.data_dir.glob("segments/*.val"):
        segment.unlink()
    server.start()
    with pytest.raises(RkvError, match="CORRUPT"):
        client.get("deleted")
    with pytest.raises(RkvError, match="CORRUPT"):
        client.get("long0")
    assert client.delete("deleted")
    assert client.op(Kind.PUT, "replaced", "mended", flags=Flag.IF_PRESENT).status == Status.OK
    assert client.erase("long", 1) == 1
    assert client.get("deleted") is None
    assert client.get("replaced") == b"mended"
    server.stop()
    assert check(server).returncode == 0


def test_a_foreign_directory_is_refused_untouched(serve, folder):
    (folder / "mine").mkdir()
    (folder / "mine" / "notes").write_text("mine")
    log = serve(start=False, durability="sync", data_dir=folder / "mine").fail_to_start(2)
    assert "is not an rdmakv data directory" in log
    assert os.listdir(folder / "mine") == ["notes"]


@pytest.mark.lab
def test_a_full_disk_refuses_writes_until_deletes_free_space(serve, connect, folder, cleanup):
    disk = folder / "disk"
    disk.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=24m", "small", disk)
    cleanup.callback(run, "umount", disk)
    server = serve(durability="sync", memory="4M", data_dir=disk / "data")
    client = connect(server.url("rdma"))
    with pytest.raises(RkvError, match="FULL: .*the disk is full") as refusal:
        client.fill("key", 1000, 30_000, batch=1)
    stored = refusal.value.answer.done
    assert client.hits("key", stored, 30_000) == stored > 50
    assert client.erase("key", stored // 2) == stored // 2
    wait_until(
        lambda: kvctl(server.url("local"), "put", "again", "x" * 30_000).returncode == 0, "room"
    )
    server.kill()
    server.start()
    assert client.hits("key", stored, 30_000) == stored - stored // 2
    assert client.get("again") == b"x" * 30_000


@pytest.mark.parametrize("size", [20_000, LONG])
def test_a_disk_budget_refuses_writes_until_keys_are_deleted(serve, connect, size):
    server = serve(durability="sync", disk_budget="8M")
    client = connect(server.url("local"))
    with pytest.raises(RkvError, match="FULL: .*--disk-budget") as refusal:
        client.fill("key", 16 * MIB // size, size, batch=1)
    stored = refusal.value.answer.done
    assert 4 * MIB < stored * size <= 8 * MIB
    assert client.hits("key", stored, size) == stored
    assert client.erase("key", stored // 2) == stored // 2
    client.fill("more", stored // 4, size, batch=8)
    with pytest.raises(RkvError, match="TOO_LARGE: .*--disk-budget"):
        client.fill("huge", 1, 9 * MIB)


@pytest.mark.parametrize("size", [4000, LONG])
def test_a_disk_budget_that_evicts_makes_a_cache_that_restarts_warm(serve, connect, size):
    server = serve(durability="async", disk_budget="8M", when_disk_full="evict", log_size="2M")
    client = connect(server.url("local"))
    client.put("hot", "value")
    step = MIB // 2 // size
    for first in range(0, 80 * step, step):
        client.fill("key", step, size, first=first, batch=16)
        assert kvctl(server.url("local"), "get", "hot").stdout == b"value"
    assert server.stat("disk_evictions") > 0 and server.stat("disk_used_bytes") <= 9 * MIB
    server.stop()
    assert disk_bytes(server.data_dir) < 24 * MIB
    server.start()
    warmed(server)
    kept = client.hits("key", 80 * step, size)
    assert 3 * MIB < kept * size <= 8 * MIB and server.stat("requests_get") == 0
    assert client.hits("key", step, size, first=79 * step) > step / 2


def test_a_copy_of_a_stopped_directory_serves_too(serve, connect, folder):
    server = serve(durability="sync")
    connect(server.url("local")).fill("key", 3, LONG)
    server.kill()
    shutil.copytree(server.data_dir, folder / "copy")
    copy = serve(durability="async", data_dir=folder / "copy")
    assert connect(copy.url("local")).hits("key", 3, LONG) == 3
