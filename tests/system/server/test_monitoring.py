"""The metrics port and the server's log."""

import contextlib
import ctypes
import fcntl
import http.client
import json
import os
import re
import resource
import select
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from harness import PATIENCE_S, RkvError, free_port, kvctl, program, run, wait_until, wire
from harness.process import ROOT, promtool

DURABLE = {"durability": "sync", "log_size": "1M"}
STAMP = "2000-01-01T00:00:00Z"


@pytest.fixture
def watched(serve):
    return lambda **options: serve(metrics_port=free_port(), **options)


def fetch(server, path, method="GET"):
    """The status and the body; (0, "") while nothing listens."""
    port = server.options["metrics_port"]
    with contextlib.closing(http.client.HTTPConnection(server.host, port, PATIENCE_S)) as link:
        try:
            link.request(method, path)
        except ConnectionRefusedError:
            return 0, ""
        response = link.getresponse()
        return response.status, response.read().decode()


def visit(server):
    return socket.create_connection((server.host, server.options["metrics_port"]), PATIENCE_S)


def samples(server):
    lines = fetch(server, "/metrics")[1].splitlines()
    pairs = (line.removeprefix("rdmakv_").split() for line in lines if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


def check_with_promtool(text):
    done = subprocess.run(
        [promtool(), "check", "metrics"], input=text, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_metrics_count_what_happened_and_pass_promtool(watched, connect):
    server = watched(resp_port=free_port(), **DURABLE)
    client = connect(server.url("local"))
    client.fill("key", 30, 100, batch=1)
    assert client.hits("key", 40, 100) == 30
    client.close()
    with socket.create_connection((server.host, server.options["resp_port"]), PATIENCE_S) as redis:
        redis.sendall(b"EXISTS key0\r\n")
        assert redis.recv(100) == b":1\r\n"
    wait_until(lambda: samples(server)["one_sided_reads_total"], "the client's report has come")

    got = samples(server)
    puts = 'protocol="native",command="put"'
    assert got[f"requests_total{{{puts}}}"] == got["keys"] == got["one_sided_hits_total"] == 30
    assert (got["keyspace_misses_total"], got["one_sided_reads_total"]) == (10, 40)
    assert got[f'request_duration_seconds_bucket{{{puts},le="+Inf"}}'] == 30
    assert got['request_duration_seconds_count{protocol="resp",command="exists"}'] == 1
    assert got["sync_duration_seconds_count"] == server.stat("log_syncs") >= 30
    # Each put waited for a sync of its own.
    assert got[f"request_duration_seconds_sum{{{puts}}}"] > got["sync_duration_seconds_sum"] > 0
    assert got["arena_bytes"] == 32 << 20 > got["arena_used_bytes"] > got["index_bytes"] > 0
    assert (got["ready"], got["disk_failed"]) == (1, 0)

    text = fetch(server, "/metrics")[1]
    check_with_promtool(text)
    documented = re.findall(r"`rdmakv_(\w+)", (ROOT / "docs/reference/monitoring.md").read_text())
    # test_cluster_member.py checks those that only members have, and test_tls.py those of TLS.
    others = ("cluster_", "replication_", "tls_")
    alone = {name for name in documented if not name.startswith(others)}
    assert set(re.findall(r"# TYPE rdmakv_(\w+)", text)) == alone


def test_no_two_families_of_metrics_collide_in_openmetrics(watched):
    types = re.findall(r"# TYPE (\w+) (\w+)", fetch(watched(**DURABLE), "/metrics")[1])
    # A member's metrics are counters and gauges, and the manual lists them all.
    documented = set(
        re.findall(r"`(rdmakv_\w+)", (ROOT / "docs/reference/monitoring.md").read_text())
    )
    for name in documented - dict(types).keys():
        types.append((name, "counter" if name.endswith("_total") else "gauge"))
    endings = {
        "gauge": [""],
        "counter": ["", "_total", "_created"],
        "histogram": ["", "_bucket", "_sum", "_count", "_created"],
    }
    taken = [name.removesuffix("_total") + end for name, kind in types for end in endings[kind]]
    assert not {name for name in taken if taken.count(name) > 1}


def test_a_backups_size_is_among_the_stats(serve):
    server = serve(**DURABLE)
    assert kvctl(server.url("tcp"), "put", "key", "value").returncode == 0
    assert kvctl(server.url("tcp"), "-t", "60s", "backup").returncode == 0
    assert server.stat("backup_size_bytes") >= server.stat("backup_bytes") > 0


def test_at_a_high_rate_counts_stay_exact_and_a_sample_stands_for_the_durations(watched):
    server = watched()
    with server.raw() as connection:
        for _ in range(100):
            connection.socket.sendall(wire.frame(wire.PING) * 500)
            assert all(connection.receive() for _ in range(500))
    got, pings = samples(server), '{protocol="native",command="ping"}'
    assert got[f"requests_total{pings}"] == 50000
    assert 45000 < got[f"request_duration_seconds_count{pings}"] < 55000


@contextlib.contextmanager
def stuck(server, name):
    """Stops one of its threads for a block, as a debugger would."""
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    seize, interrupt, detach, any_thread = 0x4206, 0x4207, 17, 0x40000000
    names = Path(f"/proc/{server.pid}/task").glob("*/comm")
    [thread] = (int(path.parent.name) for path in names if path.read_text() == f"{name}\n")
    assert ptrace(seize, thread, 0, 0) == ptrace(interrupt, thread, 0, 0) == 0, ctypes.get_errno()
    os.waitpid(thread, any_thread)
    try:
        yield
    finally:
        assert ptrace(detach, thread, 0, 0) == 0, ctypes.get_errno()


def test_it_is_alive_but_not_ready_while_it_recovers(watched, connect):
    server = watched(**DURABLE)
    connect(server.url("tcp")).put("key", "value")
    server.stop()
    # The server's open() waits for as long as this lease is held.
    with (server.data_dir / "MANIFEST").open("rb") as held:
        fcntl.fcntl(held, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        server.process = subprocess.Popen(server.command())
        wait_until(lambda: fetch(server, "/healthz")[0] == 200, "it is alive")
        assert fetch(server, "/readyz") == (503, "starting\n")
        assert samples(server)["ready"] == 0
    wait_until(lambda: fetch(server, "/readyz") == (200, "ready\n"), "it is ready")


def test_it_is_alive_but_not_ready_while_it_stops(watched):
    server = watched()
    with stuck(server, "worker-1"):
        server.process.terminate()
        wait_until(lambda: fetch(server, "/readyz") == (503, "stopping\n"), "it is not ready")
        assert fetch(server, "/healthz")[0] == 200
    assert server.process.wait(PATIENCE_S) == 0


def test_it_is_neither_alive_nor_ready_while_a_worker_is_stuck(watched):
    server = watched(stall_timeout_ms=500)
    with stuck(server, "worker-1"):
        wait_until(lambda: fetch(server, "/healthz")[0] == 503, "it is not alive", 20)
        for path in ("/healthz", "/readyz"):
            status, body = fetch(server, path)
            assert status == 503 and "worker-1 has been stuck" in body
        assert samples(server)["ready"] == 0
    wait_until(lambda: fetch(server, "/healthz") == (200, "ok\n"), "it is alive again")


def test_it_is_not_ready_once_its_disk_has_failed(watched, connect):
    server = watched(**DURABLE)
    client = connect(server.url("tcp"))
    client.put("key", "value")
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (0, 0))
    with pytest.raises(RkvError):
        client.put("key", "other")
    assert fetch(server, "/readyz") == (503, "the disk has failed\n")
    assert (fetch(server, "/healthz")[0], samples(server)["disk_failed"]) == (200, 1)
    with pytest.raises(RkvError, match="not ready: the disk has failed"):
        client.ping()
    server.kill()


def test_the_metrics_port_refuses_what_it_does_not_serve(watched, serve):
    server = watched()
    assert fetch(server, "/")[0] == 404
    assert fetch(server, "/metrics", "DELETE")[0] == 405
    assert fetch(server, "/healthz?probe=1", "HEAD") == (200, "")
    for request, status in [
        (b"POST /metrics HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n", b" 405 "),
        (b"GET /" + b"x" * 17000, b" 414 "),
    ]:
        with visit(server) as visitor:
            visitor.sendall(request)
            assert status in visitor.recv(100)
    rival = serve(start=False, metrics_port=server.options["metrics_port"])
    assert "--metrics-port" in rival.find_address_taken()


def test_idle_visitors_keep_out_no_one(watched):
    server = watched()
    with contextlib.ExitStack() as stack:
        visitors = [stack.enter_context(visit(server)) for _ in range(100)]
        assert fetch(server, "/readyz")[0] == 200
        assert b" 503 " in visitors[0].recv(100)


def test_a_visitor_that_trickles_runs_out_of_time(watched):
    with visit(watched(stall_timeout_ms=500)) as slow:
        for byte in b"GET /" + b"x" * 1200:
            if select.select([slow], [], [], 0.1)[0]:
                break
            slow.sendall(bytes([byte]))
        assert b" 408 " in slow.recv(100)


def test_a_json_log_is_an_object_a_line_and_no_text_can_forge_one(serve, folder):
    awkward = folder / 'a"\\\n\x1b[2J\udcffé'
    for log_format in ("text", "json"):
        server = serve(start=False, log_format=log_format, secret_file=awkward)
        [line] = server.fail_to_start(status=2).splitlines()
        if log_format == "json":
            entry = json.loads(line)
            assert (entry["level"], len(entry["time"])) == ("error", len(STAMP))
            line = entry["message"]
        assert 'a"\\\\x0a\\x1b[2J\\xffé' in line


def test_a_flood_of_warnings_is_cut_to_a_hundred_a_second(serve):
    server = serve(threads=1)

    def floods():
        with contextlib.ExitStack() as stack:
            server.freeze()
            peers = [stack.enter_context(server.raw(greet=False)) for _ in range(250)]
            for peer in peers:
                peer.socket.sendall(wire.frame(wire.PING))
            server.thaw()
            assert all(peer.receive() for peer in peers)
        return server.stat("log_lines_dropped")

    dropped = wait_until(floods, "some lines are dropped")
    assert "too many messages" in server.log
    assert server.log.count("must greet first") + dropped == server.stat("protocol_errors")
    assert kvctl(server.url("tcp"), "-t", "60s", "ping").returncode == 0


@pytest.fixture
def full_pipe():
    """Both ends of a pipe that has no room."""
    reading, writing = os.pipe()
    os.write(writing, b"\n" * fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096))
    with open(reading, "rb") as reader, open(writing, "wb") as writer:
        yield reader, writer


def warn(server, count):
    for _ in range(count):
        with server.raw(greet=False) as peer:
            assert peer.ask(wire.frame(wire.PING)).type == wire.GOODBYE


def test_a_log_that_no_one_reads_holds_up_neither_clients_nor_a_stop(watched, connect, full_pipe):
    server = watched(start=False)
    server.process = subprocess.Popen(server.command(), stderr=full_pipe[1])
    wait_until(lambda: fetch(server, "/readyz")[0] == 200, "it is ready", 20)
    warn(server, 750)
    connect(server.url("tcp")).put("key", "value")
    server.process.terminate()
    assert server.process.wait(PATIENCE_S) == 0
    server.process = None


def test_a_log_that_overflows_counts_what_it_drops_and_keeps_its_last_lines(watched, full_pipe):
    reader, writer = full_pipe
    os.set_blocking(writer.fileno(), False)  # as some supervisors leave it
    server = watched(start=False, log_level="debug")
    server.process = subprocess.Popen(server.command(), stderr=writer)
    writer.close()
    wait_until(lambda: fetch(server, "/readyz")[0] == 200, "it is ready", 20)
    for _ in range(4):  # Each level has 100 lines a second, and a closed connection is one too.
        warn(server, 100)
        for _ in range(100):
            server.stats()
        time.sleep(1)
    dropped = server.stat("log_lines_dropped")
    server.process.terminate()
    log = reader.read().decode()
    assert server.process.wait(PATIENCE_S) == 0
    server.process = None
    assert dropped > 0 and re.search(r"warning: dropped [1-9]\d* lines here", log)
    assert log.endswith("info: stopped\n")


def test_a_failed_assertion_writes_the_lines_before_it_but_waits_for_no_reader(full_pipe):
    done = run(program("fail_assertion"), check=False)
    lines = done.stderr.splitlines()
    assert [line.split()[3] for line in lines[:-1]] == [str(number) for number in range(100)]
    assert done.returncode == -signal.SIGABRT and "broken invariant: lines == 0" in lines[-1]
    unread = subprocess.run(
        program("fail_assertion"), stderr=full_pipe[1], timeout=PATIENCE_S, check=False
    )
    assert unread.returncode == -signal.SIGABRT


def test_no_path_can_forge_a_stat_or_a_metric_or_drive_a_terminal(watched, folder):
    server = watched(data_dir=folder / "a\nkeys 77\n\x1b[2J\u009b", **DURABLE)
    assert kvctl(server.url("tcp"), "-t", "60s", "backup").returncode == 0
    with server.raw() as connection:
        stats = connection.ask(wire.frame(wire.STATS)).data.decode()
    assert "a\\x0akeys 77\\x0a\\x1b[2J\\xc2\\x9b" in stats
    for text in (stats, fetch(server, "/metrics")[1], server.log):
        assert text.replace("\n", "").isprintable() and "\nkeys 77" not in text
    assert samples(server)["keys"] == 0
