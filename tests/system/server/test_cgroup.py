"""The limits of a container or a unit, in a mock tree that only the server's process sees."""

import itertools
import os
import re

import pytest

from harness import program, run

MIB = 1 << 20
V1_UNLIMITED = 9223372036854771712
MOUNTS = 'for name in cgroup mountinfo; do mount --bind "$0/$name" /proc/$$/$name; done; exec "$@"'


@pytest.fixture
def confine(folder):
    """confine({file: content}) is the prefix of a command that runs in the group /pod/app."""
    numbers = itertools.count()

    def confine(files, version=2, root="/"):
        mock = folder / f"mock{next(numbers)}"
        tree = mock / "cgroup tree"
        for name, content in {"cgroup.procs": "", **files}.items():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_text(f"{content}\n")
        point = str(tree).replace(" ", r"\040")
        if version == 2:
            groups = "0::/pod/app\n"
            mounts = f"30 20 0:26 {root} {point} rw shared:4 - cgroup2 cgroup2 rw\n"
        else:
            groups = "5:cpuset:/\n4:memory:/pod/app\n3:cpu,cpuacct:/pod/app\n0::/\n"
            mounts = "".join(
                f"30 20 0:26 {root} {point}/{kind} rw - cgroup cgroup rw,{kind}\n"
                for kind in ("cpuset", "cpu,cpuacct", "memory")
            )
        (mock / "cgroup").write_text(groups)
        (mock / "mountinfo").write_text("20 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts)
        return ["unshare", "--map-root-user", "--mount", "sh", "-ec", MOUNTS, str(mock)]

    return confine


def shown(prefix, *flags):
    lines = run(*prefix, program("kvserver"), "--print-config", *flags).stdout.splitlines()
    return dict(line.split(" = ", 1) for line in lines)


LIMIT = 128 * MIB


@pytest.mark.parametrize(
    "cgroup",
    [
        ({"pod/app/memory.max": LIMIT},),
        ({"pod/app/memory.max": "max", "pod/memory.max": LIMIT, "memory.max": 8 * LIMIT},),
        ({"pod/app/memory.max": 8 * LIMIT, "pod/app/memory.high": LIMIT},),
        ({"app/memory.max": LIMIT, "pod/app/memory.max": MIB}, 2, "/pod"),
        ({"memory/pod/app/memory.limit_in_bytes": LIMIT}, 1),
        (
            {
                "memory/pod/app/memory.limit_in_bytes": V1_UNLIMITED,
                "memory/pod/memory.limit_in_bytes": LIMIT,
            },
            1,
        ),
        ({"memory/memory.stat": f"cache 0\nhierarchical_memory_limit {LIMIT}"}, 1, "/pod/app"),
    ],
    ids=["v2", "v2-parent", "v2-high", "v2-subtree", "v1", "v1-parent", "v1-hidden-parent"],
)
def test_the_least_limit_above_the_server_counts(confine, cgroup):
    prefix = confine(*cgroup)
    found = shown(prefix, "--threads", 1)
    assert (found["memory"], found["log-size"]) == ("32M", "16M")
    refused = run(*prefix, program("kvserver"), "--print-config", "--memory=1G", check=False)
    assert refused.returncode == 2 and "memory limit is 128 MiB" in refused.stderr


@pytest.mark.parametrize(
    "cgroup",
    [
        ({"pod/app/memory.max": "max", "pod/other/memory.max": MIB},),
        ({"pod/app/memory.max": 1024 * MIB},),
        ({"memory.max": MIB}, 2, "/po"),
        ({"memory/pod/app/memory.limit_in_bytes": V1_UNLIMITED}, 1),
    ],
)
def test_the_defaults_stay_where_they_fit(confine, cgroup):
    found = shown(confine(*cgroup))
    assert found["memory"] == "256M" and "log-size" not in found


@pytest.mark.parametrize("limit_mib", [64, 100, 256, 512])
def test_the_defaults_of_a_member_leave_room_for_its_clients(confine, limit_mib):
    prefix = confine({"pod/app/memory.max": limit_mib * MIB})
    found = shown(prefix, "--etcd", "http://127.0.0.1:1", "--threads", 1)
    sizes = [int(found[name].removesuffix("M")) for name in ("memory", "log-size", "backlog-size")]
    assert limit_mib / 4 <= sum(sizes) <= limit_mib * 3 / 4
    assert sum(sizes) + int(found["resp-memory"].removesuffix("M")) <= limit_mib


def test_defaults_share_what_a_given_size_leaves(confine):
    prefix = confine({"pod/app/memory.max": 256 * MIB})
    assert shown(prefix, "--threads=1", "--memory=128M")["log-size"] == "32M"
    assert shown(prefix, "--threads=1", "--log-size=192M")["memory"] == "32M"


def test_a_server_starts_with_the_fitted_sizes(confine, serve):
    server = serve(prefix=confine({"pod/memory.max": LIMIT}), memory=None, durability="sync")
    assert "an arena of 32 MiB" in server.log and "memory limit of 128 MiB" in server.log
    assert server.stat("log_bytes_max") == 16 * MIB


@pytest.mark.parametrize("name", ["memory", "log-size", "resp-memory"])
def test_a_size_that_cannot_fit_is_refused_with_one_that_can(confine, serve, folder, name):
    prefix = confine({"pod/memory.max": LIMIT})
    (folder / "my.conf").write_text(f"{name} = 128M\n")
    options = {"memory": None, "durability": "sync", "config": folder / "my.conf", "resp_port": 1}
    server = serve(start=False, prefix=prefix, **options)
    log = server.fail_to_start(2)
    assert f"my.conf, line 1: --{name} is 128 MiB" in log and not server.data_dir.exists()
    fits = re.search(r"lower it to (\d+M)", log)[1]
    assert shown(prefix, f"--{name}", fits, "--threads=2", "--resp-port=1")[name] == fits


def test_a_limit_that_nothing_fits_is_named(confine, serve):
    server = serve(start=False, prefix=confine({"memory.max": 8 * MIB}), memory=None)
    assert "memory limit is 8 MiB" in server.fail_to_start(2)


def test_pages_from_the_hugetlb_pool_do_not_count(confine):
    flags = ("--huge-pages=hugetlb", "--memory=1G")
    assert shown(confine({"memory.max": LIMIT}), *flags)["memory"] == "1G"


MANY_PROCESSORS = """
#include <string.h>
int sched_getaffinity(int pid, size_t bytes, void *set)
{
    memset(set, 0, bytes);
    memset(set, 0xff, 8);
    return 0;
}
"""


def test_the_default_of_threads_follows_the_processor_quota(confine, folder):
    (folder / "many.c").write_text(MANY_PROCESSORS)
    run("cc", "-shared", "-fPIC", "-o", folder / "many.so", folder / "many.c")
    sanitizer = f"ASAN_OPTIONS={os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0"
    on_64_processors = ["env", f"LD_PRELOAD={folder}/many.so", sanitizer]

    def threads(*cgroup):
        return int(shown([*confine(*cgroup), *on_64_processors])["threads"])

    assert threads({"pod/app/cpu.max": "max 100000"}) == 8
    assert threads({"pod/app/cpu.max": "max 100000", "pod/cpu.max": "350000 100000"}) == 2
    assert threads({"pod/app/cpu.max": "10000 100000"}) == 1
    v1 = {"cpu,cpuacct/pod/cpu.cfs_period_us": 50000}
    assert threads({**v1, "cpu,cpuacct/pod/cpu.cfs_quota_us": 300000}, 1) == 3
    assert threads({**v1, "cpu,cpuacct/pod/cpu.cfs_quota_us": -1}, 1) == 8
