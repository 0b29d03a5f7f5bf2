"""How a server treats its data directory's files, and what it does when they go away."""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from harness import RkvError, Status, failure, free_port, kvctl, run, wait_until


def replace_with_a_copy(path):
    shutil.copy(path, path.with_suffix(".copy"))
    path.with_suffix(".copy").rename(path)


def restore_a_copy(directory):
    shutil.copytree(directory.rename(directory.with_suffix(".old")), directory)


ACCIDENTS = {
    "deleted": shutil.rmtree,
    "moved": lambda directory: directory.rename(directory.with_suffix(".old")),
    "restored": restore_a_copy,
    "no-segments": lambda directory: shutil.rmtree(directory / "segments"),
    "no-index": lambda directory: shutil.rmtree(directory / "index"),
    "other-manifest": lambda directory: replace_with_a_copy(directory / "MANIFEST"),
    "no-format": lambda directory: (directory / "FORMAT").unlink(),
    "other-lmdb": lambda directory: replace_with_a_copy(directory / "index" / "0.mdb"),
}


def stop_failed(server):
    server.process.terminate()
    status = server.process.wait(30)
    server.process = None
    assert status == 1 and "deleted, moved or replaced" in server.log


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_no_write_is_acknowledged_once_the_files_are_gone(serve, connect, accident):
    server = serve(durability="sync", log_size="1M")
    client = connect(server.url("local"))
    client.put("before", "kept")
    ACCIDENTS[accident](server.data_dir)
    assert failure(client.put, "after", "lost") in (Status.OUTCOME_UNKNOWN, Status.IO)
    with pytest.raises(RkvError, match="deleted, moved or replaced") as refusal:
        client.put("later", "lost")
    assert refusal.value.status == Status.IO
    assert server.stats()["disk_state"] == "failed"
    assert client.get("after") is None
    # The message advises this.
    assert b"before" in kvctl(server.url("local"), "dump").stdout
    stop_failed(server)


@pytest.mark.parametrize("durability", ["async", "sync"])
def test_an_idle_server_notices_that_a_file_is_gone(serve, durability):
    server = serve(durability=durability)
    segment = min(server.data_dir.glob("segments/*.log"))
    segment.unlink()
    wait_until(lambda: server.stats()["disk_state"] == "failed", "the disk has failed")
    assert f"{segment} has been deleted" in server.stats()["disk_error"]
    stop_failed(server)


def test_waiting_long_values_hold_no_descriptors(serve, connect):
    limit, port = ["prlimit", "--nofile=200"], free_port()
    server = serve(prefix=limit, durability="sync", memory="128M", resp_port=port)
    # One transaction has all of its long values written before it commits any.
    words = [b"MSET", *(word for n in range(200) for word in (b"key%d" % n, b"v" * 70_000))]
    with socket.create_connection((server.host, port)) as link:
        link.sendall(b"*%d\r\n" % len(words))
        link.sendall(b"".join(b"$%d\r\n%s\r\n" % (len(word), word) for word in words))
        assert link.recv(1000) == b"+OK\r\n"
    assert connect(server.url("local")).get("key199") == b"v" * 70_000


def cached_bytes(paths):
    sizes = run("fincore", "--bytes", "--noheadings", "--output=RES", *paths).stdout
    return sum(map(int, sizes.split()))


@pytest.mark.parametrize("count, size", [(150_000, 200), (40_000, 1000)], ids=["index", "segment"])
def test_a_cold_get_reads_little_more_than_its_value(serve, connect, count, size):
    server = serve(durability="async", memory="4M", threads=1)
    client = connect(server.url("tcp"))
    client.fill("key", count, size, batch=1000)
    server.stop()
    trees = list(server.data_dir.glob("index/*.mdb"))
    for tree in trees:
        with tree.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    server.start()
    wait_until(lambda: server.stats()["warm_state"] == "done", "the arena is full")
    before = cached_bytes(trees) + server.stat("disk_read_bytes")
    assert before < 20 << 20, "the files did not leave the page cache"
    loads = server.stat("disk_loads")  # of any key that eviction had taken for a used one
    for number in range(30_000, 40_000, 500):
        assert client.hits("key", 1, size, first=number) == 1
    assert server.stat("disk_loads") == loads + 20
    assert 0 < cached_bytes(trees) + server.stat("disk_read_bytes") - before <= 20 * 16 << 10


def test_the_trees_are_checkpointed_side_by_side(serve, connect, folder):
    trace = ["env", "ASAN_OPTIONS=detect_leaks=0", "strace", "--daemonize", "--follow-forks"]
    trace += ["--decode-fds=path", "-o", str(folder / "trace"), "--trace=fdatasync"]
    server = serve(prefix=[*trace, "--inject=fdatasync:delay_enter=100ms"], durability="sync")
    connect(server.url("local")).fill("key", 20_000, 10, batch=5000)
    server.stop()
    # strace breaks off the line of a call that is under way when another thread's begins.
    overlap = r"\.mdb> <unfinished \.\.\.>\n\d+ +fdatasync\(\d+<\S+\.mdb>"
    assert re.search(overlap, (folder / "trace").read_text())


def test_another_lmdb_is_named_and_not_taken_for_damage(serve, connect, folder):
    server = serve(durability="sync")
    connect(server.url("local")).put("key", "value")
    server.stop()
    source = "char *mdb_version(int *a, int *b, int *c) { *a = 1, *b = *c = 0; return 0; }"
    shim = folder / "lmdb1.so"
    subprocess.run(["cc", "-shared", "-xc", "-o", shim, "-"], input=source, text=True, check=True)
    server.prefix = ["env", f"LD_PRELOAD={shim}", "ASAN_OPTIONS=verify_asan_link_order=0"]
    log = server.fail_to_start()
    assert "runs with LMDB 1.0.0" in log and "damaged" not in log
    server.prefix = []
    assert connect(server.start().url("local")).get("key") == b"value"


def test_the_build_refuses_lmdb_1(folder):
    (folder / "lmdb.pc").write_text("Name: lmdb\nDescription: a mock\nVersion: 1.0.0\n")
    command = ["cmake", "-S", Path(__file__).parents[3], "-B", folder / "build"]
    result = run("env", f"PKG_CONFIG_PATH={folder}", *command, check=False)
    assert result.returncode and "This is LMDB 1.0.0" in result.stderr
