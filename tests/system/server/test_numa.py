"""Placement on NUMA nodes, judged by what the kernel shows.

The guest's node 0 has processor 0, and node 1 has processor 1."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest

from harness import lab, rdma_address, wait_until

pytestmark = pytest.mark.lab

SECOND_ADDRESS = "198.51.100.1"  # of eth1


@pytest.fixture
def plug(cleanup):
    """plug("eth0", 1) says that the card is on node 1, as firmware would."""

    def plug(interface, node):
        path = Path(f"/sys/class/net/{interface}/device").resolve().parent / "numa_node"
        cleanup.callback(path.write_text, path.read_text())
        path.write_text(str(node))

    return plug


def processors(server):
    """Those that the workers may use, and those that every other thread may."""
    masks = {True: set(), False: set()}
    for task in Path(f"/proc/{server.pid}/task").iterdir():
        is_worker = (task / "comm").read_text().startswith("worker")
        masks[is_worker].add(tuple(sorted(os.sched_getaffinity(int(task.name)))))
    (workers,), (others,) = masks[True], masks[False]
    return workers, others


def arena(server):
    """Its policy, and its MiB on each node. The device has made it all resident."""
    lines = Path(f"/proc/{server.pid}/numa_maps").read_text().splitlines()
    (line,) = (line for line in lines if "rdmakv-arena" in line)
    pages = re.findall(r" N(\d+)=(\d+)", line)
    return line.split()[1], Counter({int(node): int(count) / 256 for node, count in pages})


@pytest.mark.parametrize("node", [0, 1])
def test_workers_and_the_arena_go_to_the_node_of_the_device(serve, connect, plug, node):
    plug("eth0", node)
    server = serve(threads=1, memory="8M")
    assert processors(server) == ((node,), (0, 1))
    assert arena(server) == (f"prefer:{node}", {node: 8})
    assert f"NUMA node {node}, near the RDMA device" in server.log
    client = connect(server.url("rdma"))
    client.put("key", "value")
    assert client.get("key") == b"value"


def test_a_node_that_is_too_small_is_filled_and_then_passed_over(serve, plug, cleanup):
    plug("eth0", 1)
    node = Path("/sys/devices/system/node/node1")
    pool = node / "hugepages/hugepages-2048kB/nr_hugepages"

    def mib_of(field):
        return int(re.search(rf"{field}: +(\d+)", (node / "meminfo").read_text())[1]) // 1024

    Path("/proc/sys/vm/drop_caches").write_text("3")  # or the arena would have to be large
    cleanup.callback(pool.write_text, "0")
    pool.write_text(str((mib_of("MemFree") - 96) // 2))  # takes most of the node
    # Not by what is free now: the kernel may free more meanwhile, such as cached files.
    size_mib = mib_of("MemTotal") - 2 * int(pool.read_text()) + 8
    server = serve(threads=2, memory=f"{size_mib}M")
    policy, mib = arena(server)
    assert policy == "prefer:1"
    assert mib[1] >= 8 and mib[0] >= 8
    # The kernel compacts the full node, and does not count a page while it tries to move it.
    wait_until(lambda: arena(server)[1].total() == size_mib, "the whole arena is counted")
    assert processors(server) == ((0, 1), (0, 1))
    assert "fewer processors than --threads" in server.log


PREFER_NODE_0 = """
import ctypes, os, sys
ctypes.CDLL("libnuma.so.1").numa_set_preferred(0)
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("options", "workers", "policy"),
    [
        ({"numa": "off"}, (0, 1), "default"),
        ({"bind": "127.0.0.1"}, (0, 1), "default"),
        ({"cpus": 0}, (0,), "prefer:0"),
        ({"cpus": 0, "numa": "off"}, (0,), "default"),
        ({"prefix": ["taskset", "-c", "0"]}, (0,), "default"),
        ({"prefix": ["/usr/bin/python3", "-Sc", PREFER_NODE_0]}, (0, 1), "prefer:0"),
    ],
    ids=["off", "loopback", "cpus", "cpus-off", "taskset", "own-policy"],
)
def test_what_the_operator_chose_comes_first(serve, plug, options, workers, policy):
    plug("eth0", 1)
    server = serve(threads=1, memory="4M", **options)
    assert (processors(server)[0], arena(server)[0]) == (workers, policy)


def test_only_devices_that_are_served_count_and_several_share_the_arena(serve, plug, cleanup):
    plug("eth0", 1)
    plug("eth1", 0)
    lab.add_device(lab.SECOND_DEVICE, "eth1")
    cleanup.callback(lab.delete_device, lab.SECOND_DEVICE)
    for bind, workers, policy in [
        (SECOND_ADDRESS, (0,), "prefer:0"),
        (f"{rdma_address()},{SECOND_ADDRESS}", (0, 1), "interleave:0-1"),
        ("0.0.0.0", (0, 1), "interleave:0-1"),
    ]:
        server = serve(bind=bind, threads=1, memory="4M")
        assert (processors(server)[0], arena(server)[0]) == (workers, policy)
        server.stop()
