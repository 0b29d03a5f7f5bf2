"""Pinning, polling, huge pages and the traffic class, each judged by what the kernel shows."""

import os
import re
import socket
import struct
import sys
import time
from pathlib import Path

import pytest

from harness import RkvError, Status, rdma_address, wait_until, wire
from harness.takeover import take_over

POOL = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
SHARED_POLICY = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")


def test_each_worker_is_pinned_and_no_other_thread(serve):
    allowed = os.sched_getaffinity(0)
    chosen = sorted(allowed)[-2:]
    server = serve(cpus=",".join(map(str, chosen)), threads=None, durability="async")
    assert server.stat("threads") == len(chosen)
    masks = [os.sched_getaffinity(int(task)) for task in os.listdir(f"/proc/{server.pid}/task")]
    assert all({cpu} in masks for cpu in chosen)
    assert masks.count(allowed) >= len(masks) - len(chosen)


def test_a_worker_polls_longer_for_the_rest_of_a_value_but_not_for_ever(serve):
    poll_s = 0.05
    server = serve(threads=1, poll_us=round(poll_s * 1e6))

    def worker_sleeps():
        stats = Path(f"/proc/{server.pid}/task").glob("*/stat")
        return any("(worker-0) S" in stat.read_text() for stat in stats)

    with server.raw() as connection:
        began = time.monotonic()
        first_piece = wire.frame(wire.PUT, b"key", b"1", size=2, flags=wire.MORE)
        connection.ask(wire.frame(wire.PING) + first_piece)
        wait_until(worker_sleeps, "the worker gives up polling")
        assert time.monotonic() - began >= 7 * poll_s
        assert connection.ask(wire.frame(wire.PIECE, data=b"2")).status == Status.OK


def arena_kib(pid, field):
    """Summed over the process's mappings of the arena."""
    mappings = Path(f"/proc/{pid}/smaps").read_text().split("VmFlags")
    sizes = (re.search(rf"{field}: +(\d+)", text) for text in mappings if "rdmakv-arena" in text)
    return sum(int(size[1]) for size in sizes)


@pytest.mark.lab
def test_hugetlb_refuses_without_pages_and_works_with_those_it_asks_for(serve, connect, cleanup):
    server = serve(start=False, huge_pages="hugetlb", memory="11M", slice_size="4M")
    cleanup.callback((POOL / "nr_hugepages").write_text, "0")
    (POOL / "nr_hugepages").write_text("3")
    log = server.fail_to_start()
    assert "needs 5 pages of 2 MiB, and 3 are free" in log
    assert f"`echo 5 > {POOL}/nr_hugepages`" in log

    (POOL / "nr_hugepages").write_text("5")
    server.start()
    assert int((POOL / "free_hugepages").read_text()) == 0
    local, remote = connect(server.url("local")), connect(server.url("rdma"))
    local.fill("key", 100, 50_000)
    take_over(server)  # which needs no more pages
    for client in (local, remote):
        client.ping()
    server.freeze()
    assert local.hits("key", 100, 50_000) == 100
    assert remote.hits("key", 5, 50_000) == 5
    assert arena_kib(local.pid, "Shared_Hugetlb") >= 4096


def test_the_arena_gets_its_memory_a_little_ahead_of_its_use(serve, connect):
    ahead, plain = serve(memory="128M"), serve(memory="128M", huge_pages="off")
    for server in (ahead, plain):
        connect(server.url("local")).fill("key", 100, 50_000)
    used_kib = arena_kib(plain.pid, "Rss")
    assert 4096 < used_kib < 8192
    wait_until(lambda: arena_kib(ahead.pid, "Rss") > used_kib + 1024, "the pager is ahead")
    assert arena_kib(ahead.pid, "Rss") <= 8192 + (36 << 10)


WITHOUT_HUGE_PAGES = """
import ctypes, os, sys
PR_SET_THP_DISABLE = 41
assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize(
    "options", [{"prefix": [sys.executable, "-c", WITHOUT_HUGE_PAGES]}, {"slice_size": "1M"}]
)
def test_a_server_that_gets_no_huge_pages_says_so_once(serve, connect, options):
    server = serve(**options)
    connect(server.url("local")).fill("key", 200, 50_000)
    assert arena_kib(server.pid, "ShmemPmdMapped") == 0
    wait_until(lambda: "ordinary pages" in server.log, "the server says so")
    server.stop()
    assert server.log.count("using ordinary pages") == 1
    assert "ordinary pages" not in serve(huge_pages="off", **options).log


@pytest.mark.lab
def test_transparent_pages_are_huge_for_local_clients_too(serve, connect):
    assert "[never]" in SHARED_POLICY.read_text()
    server = serve(bind="127.0.0.1", memory="9M")
    assert "ordinary pages" not in server.log
    client = connect(server.url("local"))
    client.fill("key", 100, 50_000)
    wait_until(lambda: arena_kib(server.pid, "ShmemPmdMapped") >= 6144, "the pages are huge")
    assert client.hits("key", 100, 50_000) == 100
    assert arena_kib(client.pid, "ShmemPmdMapped") >= 4096


@pytest.mark.lab
@pytest.mark.parametrize("policy", ["never", "advise", "deny"])
def test_a_registered_arena_stays_whole_under_each_policy(serve, connect, cleanup, policy):
    cleanup.callback(SHARED_POLICY.write_text, "never")
    SHARED_POLICY.write_text(policy)
    server = serve(memory="9M")
    assert (f"echo advise > {SHARED_POLICY}" in server.log) == (policy != "advise")
    assert ("ordinary pages" in server.log) == (policy != "advise")
    remote = connect(server.url("rdma"))
    connect(server.url("local")).fill("key", 100, 50_000)
    if policy != "never":
        assert arena_kib(server.pid, "ShmemPmdMapped") == (8192 if policy == "advise" else 0)
        assert arena_kib(serve(memory="9M", huge_pages="off").pid, "ShmemPmdMapped") == 0
    server.freeze()
    assert remote.hits("key", 100, 50_000) == 100


def classes_on_the_cable(action):
    """The traffic classes of RoCE's connected packets: those that this guest sent, and received."""
    every_protocol, roce_port, last_connected_opcode = 3, 4791, 0x1F
    sent, received = set(), set()
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
        tap.bind(("eth0", every_protocol))
        action()
        tap.setblocking(False)
        try:
            while True:
                packet, (_, _, direction, *_) = tap.recvfrom(64)
                fields = struct.unpack_from("!BB7xB12xH4xB", packet.ljust(64))
                version, traffic_class, protocol, port, opcode = fields
                roce = (version, protocol, port) == (0x45, socket.IPPROTO_UDP, roce_port)
                if roce and opcode <= last_connected_opcode:
                    (sent if direction == socket.PACKET_OUTGOING else received).add(traffic_class)
        except BlockingIOError:
            return sent, received


@pytest.mark.lab
@pytest.mark.parametrize(("own", "expected"), [(None, 96), (104, 104)])
@pytest.mark.roce
def test_packets_carry_the_traffic_class(serve, connect, own, expected):
    server = serve(traffic_class=own, memory="4M")
    client = connect(server.url("rdma"), on_peer=True, prefix=["env", "RDMAKV_TRAFFIC_CLASS=96"])

    def exchange():
        client.put("key", "value")
        assert client.get("key") == b"value"

    assert classes_on_the_cable(exchange) == ({expected}, {96})


@pytest.mark.rdma
def test_a_client_refuses_a_bad_traffic_class(connect):
    with pytest.raises(RkvError, match="from 0 to 255"):
        connect(f"rdma://{rdma_address()}:1", prefix=["env", "RDMAKV_TRAFFIC_CLASS=300"])
