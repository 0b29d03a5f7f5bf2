"""kvctl doctor, on set-ups that are whole and on ones broken in each way that it checks."""

import re
from pathlib import Path

import pytest

from harness import free_port, kvctl, lab, program, rdma_address, run

CHECKS = {"module", "device", "provider", "port", "address", "mtu", "memlock", "namespace"}


class Report:
    def __init__(self, text):
        print(text)
        self.text = text
        pattern = r"^(ok|skip|warn|FAIL) +(\S+) +(.*)\n((?:  fix .*\n)*)"
        self.findings = re.findall(pattern, text + "\n", re.M)
        assert {check for _, check, _, _ in self.findings} >= CHECKS | {"io_uring"}

    def checks(self, verdict):
        return [check for found, check, _, _ in self.findings if found == verdict]

    def said(self, verdict, check):
        return [text for *found, text, _ in self.findings if found == [verdict, check]]

    def fix(self, check):
        """For each of the three places, from the check's first fault."""
        text = next(fix for _, found, _, fix in self.findings if found == check and fix)
        fixes = dict(re.findall(r"  fix (\S+) +(.*)", text))
        assert list(fixes) == ["shell", "systemd", "Docker"]
        return fixes

    def apply(self, check):
        """Runs the shell's fix, as printed."""
        command = self.fix(check)["shell"].split("sudo ", 1)[1].replace("sudo ", "")
        run("sh", "-ec", re.split(r"[;,] | \(", command)[0])


def doctor(*url, prefix=()):
    done = run(*prefix, program("kvctl"), "-t", "60s", "doctor", *url, check=False)
    report = Report(done.stdout)
    assert done.returncode == (2 if report.checks("FAIL") else 0), done.stderr
    return report


def hiding(folder):
    """A command prefix under which the folder is empty, as in a container that lacks it."""
    return ["unshare", "--mount", "sh", "-ec", f'mount -t tmpfs none {folder}; exec "$@"', "-"]


def ip(*lines):
    run("sh", "-ec", 'printf "%s\\n" "$@" | ip -batch -', "-", *lines)


def open_nodes():
    for node in Path("/dev/infiniband").iterdir():
        node.chmod(0o666)


def test_a_server_is_reached_on_any_machine_and_a_missing_one_is_told(serve):
    server = serve()
    for transport in ("local", "tcp", "rkv"):
        assert len(doctor(server.url(transport)).said("ok", "server")) == 1
    report = doctor(f"{server.url('rkv')},127.0.0.1:{free_port()}")
    assert len(report.said("ok", "server")) == len(report.said("FAIL", "server")) == 1
    assert "systemctl start" in report.fix("server")["systemd"]
    assert "loopback" in doctor(server.url("rdma")).said("FAIL", "address")[-1]

    assert b"answers over its socket" in kvctl(server.url("local"), "doctor").stdout
    lines = kvctl(server.url("local"), stdin=b"doctor\n").stdout.splitlines()
    assert len(lines) > 9 and all(line.startswith(b"item ") for line in lines[:-1])
    bad = kvctl(server.url("local"), "doctor", "host:1")
    assert (bad.returncode, bad.stdout) == (2, b"") and b"must begin with" in bad.stderr


def test_an_efa_is_named_as_unsupported(folder):
    device = folder / "infiniband_verbs/uverbs0/device"
    device.mkdir(parents=True)
    (device / "uevent").write_text("DRIVER=efa\nPCI_ID=1D0F:EFA1\n")
    (device.parent / "ibdev").write_text("rdmap0s6\n")
    script = f'mount --bind {folder} /sys/class; exec "$@"'
    report = doctor(prefix=["unshare", "--map-root-user", "--mount", "sh", "-ec", script, "-"])
    (said,) = report.said("FAIL", "device")
    assert "rdmap0s6" in said and "EFA" in said and "tcp://" in said


def test_denied_io_uring_is_only_a_warning():
    report = doctor(prefix=[program("deny_io_uring")])
    assert "epoll" in report.said("warn", "io_uring")[0]
    assert "seccomp" in report.fix("io_uring")["Docker"]


@pytest.mark.rdma
def test_a_whole_set_up_passes_and_nothing_is_written(serve):
    server = serve(memory="4M", slice_size="1M")
    report = doctor(server.url("rkv"))
    assert not report.checks("FAIL") and not report.checks("skip")
    assert [text.split(" from")[0] for text in report.said("ok", "read")] == ["64 B", "1 MiB"]
    stats = server.stats()
    assert stats["requests_put"] == stats["requests_delete"] == stats["keys"] == "0"

    report = doctor(f"rdma://{rdma_address()}:{free_port()}")
    assert report.checks("FAIL") == ["server"]
    assert f"--bind {rdma_address()}" in report.fix("server")["shell"]


@pytest.mark.lab
@pytest.mark.parametrize(
    ("prefix", "check", "docker"),
    [
        (hiding("/dev/infiniband"), "device", "--device /dev/infiniband"),
        (hiding("/etc/libibverbs.d"), "provider", "ibverbs-providers"),
        (["unshare", "--net"], "namespace", "--network host"),
    ],
    ids=["nodes", "provider", "namespace"],
)
def test_what_a_container_may_lack(prefix, check, docker):
    report = doctor(prefix=prefix)
    assert report.checks("FAIL") == [check] and "read" in report.checks("skip")
    assert docker in report.fix(check)["Docker"]


@pytest.mark.lab
def test_memlock():
    report = doctor(prefix=lab.as_nobody(64 << 10))
    assert report.checks("FAIL") == ["memlock"] and "64 KiB" in report.text
    assert "LimitMEMLOCK=infinity" in report.fix("memlock")["systemd"]
    report = doctor(prefix=lab.as_nobody(2 << 20))  # the least that it accepts
    assert report.said("ok", "port") == [f"{lab.DEVICE} port 1 (eth0) is active"]
    assert report.checks("warn") == ["memlock"] and len(report.said("ok", "read")) == 2


@pytest.mark.lab
@pytest.mark.roce
def test_a_missing_module_and_device_are_mended_by_the_printed_fixes(cleanup):
    restore = "modprobe rdma_ucm; rdma link show rxe0/1 || rdma link add rxe0 type rxe netdev eth0"
    cleanup.callback(open_nodes)
    cleanup.callback(run, "sh", "-ec", restore)
    run("sh", "-ec", "rdma link delete rxe0; rmmod rdma_ucm")
    report = doctor()
    assert report.checks("FAIL") == ["module", "device"]
    report.apply("module")
    report.apply("device")

    assert len(doctor().said("ok", "read")) == 2

    for node in Path("/dev/infiniband").glob("uverbs*"):
        node.chmod(0o600)
    nobody = ["setpriv", "--reuid=65534", "--inh-caps=+dac_read_search"]
    report = doctor(prefix=[*nobody, "--ambient-caps=+dac_read_search"])
    assert report.checks("FAIL") == ["device"]
    assert "chmod 666 /dev/infiniband/uverbs" in report.fix("device")["shell"]


@pytest.mark.lab
@pytest.mark.roce
def test_two_subnets_and_a_device_that_is_down(serve, cleanup):
    run("modprobe", "dummy", "numdummies=0")
    ip("link add near up type dummy", "link add dark type dummy", "link add plain up type dummy")
    cleanup.callback(ip, *(f"link delete {name}" for name in ("near", "dark", "plain")))
    ip("address add 203.0.113.1/25 dev near", "address add 203.0.113.129/25 dev plain")
    for device, interface in (("rxe1", "near"), ("rxe2", "dark")):
        lab.add_device(device, interface)
        cleanup.callback(run, "rdma", "link", "delete", device)
    server = serve(bind="0.0.0.0", memory="4M")

    hosts = (rdma_address(), "203.0.113.1", "203.0.113.129")
    report = doctor("rkv://" + ",".join(f"{host}:{server.port}" for host in hosts))
    assert [text.split()[-1] for text in report.said("ok", "read")] == ["rxe0"] * 2 + ["rxe1"] * 2
    assert report.checks("FAIL") == ["address"]
    assert "203.0.113.129, which no RDMA device has" in report.said("FAIL", "address")[0]
    assert sorted(report.checks("warn")) == ["mtu", "port"]
    assert "rxe2 port 1 (dark)" in report.said("warn", "port")[0]

    server.stop()
    report.apply("port")
    report.apply("mtu")
    report = doctor()
    assert not report.checks("FAIL") and not report.said("warn", "port")
    assert "rxe1 port 1 (near): packets carry 4096 B" in report.said("ok", "mtu")
    assert "ip address add ADDRESS/PREFIX dev dark" in report.fix("address")["shell"]

    # Where only that device can be opened, its lack of an address is a failure; so is a dead port.
    verbs = Path("/sys/class/infiniband_verbs").glob("uverbs*")
    node = next(each.name for each in verbs if (each / "ibdev").read_text() == "rxe2\n")
    script = (
        "cp -a /dev/infiniband/$0 /dev/infiniband/rdma_cm /mnt; mount --move /mnt /dev/infiniband"
    )
    alone = [*hiding("/mnt"), "sh", "-ec", script + '; exec "$@"', node]
    assert doctor(prefix=alone).checks("FAIL") == ["address"]
    ip("link set dark down")
    assert doctor(prefix=alone).checks("FAIL") == ["port"]


@pytest.mark.lab
@pytest.mark.roce
def test_a_path_that_drops_full_packets_fails_only_the_large_read(serve, cleanup):
    server = serve(memory="4M")
    ip("link set eth0 mtu 1500")  # the second guest keeps 4,200
    cleanup.callback(ip, "link set eth0 mtu 4200")
    there = lab.on_peer([program("kvctl"), "-t", "60s", "doctor", server.url("rdma")])
    report = Report(there.finish())
    assert report.checks("FAIL") == ["read"] and len(report.said("ok", "read")) == 1
    assert "MTU" in report.said("FAIL", "read")[0]
    assert "ip link set eth0 mtu" in report.fix("read")["shell"]


@pytest.mark.lab
@pytest.mark.roce
def test_a_route_with_a_small_mtu(cleanup):
    ip("route add 192.0.2.99 dev eth0 mtu 1500")
    cleanup.callback(ip, "route delete 192.0.2.99")
    report = doctor("rdma://192.0.2.99")
    assert report.checks("FAIL") == ["mtu"] and "MTU of 1500" in report.text
