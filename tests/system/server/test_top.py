"""kvctl top, in a real terminal."""

import re
import shlex

import pytest

from harness import free_port, kvctl, program, run, wait_until


class Terminal:
    def __init__(self, folder):
        self.tmux = ["tmux", "-S", folder / "tmux", "-f", "/dev/null"]

    def start(self, url):
        top = shlex.join([program("kvctl"), "-s", url, "top", "--interval", "100ms"])
        script = f"""trap : INT; modes=$(stty -g); echo before; {top}; status=$?
            [ "$modes" = "$(stty -g)" ] && echo "status $status, modes restored"; read line"""
        run(*self.tmux, "new-session", "-d", "-x", 100, "-y", 24, "sh", "-c", script)

    def text(self):
        return run(*self.tmux, "capture-pane", "-p").stdout

    def shows(self, pattern):
        return wait_until(lambda: re.search(pattern, self.text()), f"it shows {pattern}").string

    def leave_by(self, key):
        run(*self.tmux, "send-keys", key)
        assert self.shows("status 0, modes restored").startswith("before\n")
        assert run(*self.tmux, "display", "-p", "#{cursor_flag}#{alternate_on}").stdout == "10\n"


@pytest.fixture
def terminal(folder):
    terminal = Terminal(folder)
    yield terminal
    print(run(*terminal.tmux, "capture-pane", "-p", ";", "kill-server", check=False).stdout)


def test_it_follows_a_server_through_load_a_resize_and_a_restart(serve, connect, terminal):
    server = serve()
    client = connect(server.url("tcp"))
    client.fill("key", 123, 100)
    terminal.start(server.url("tcp"))
    terminal.shows(r"Keys +123 in memory")
    client.flood("key", 123, 100)
    terminal.shows(r"Requests +[1-9].*put [1-9].*mean \d")
    client.rest()
    hits = server.stat("keyspace_hits")
    assert client.hits("absent", hits * 3 + 1, 100) == 0
    terminal.shows(rf"Reads .*\({100 * hits / (hits * 4 + 1):.1f}% since start\)")

    run(*terminal.tmux, "resize-window", "-x", 30, "-y", 4)
    lines = terminal.shows(r"^rdmakv.*\nRequests.*\nReads.*\nq quits; 3 more lines\n$")
    assert max(map(len, lines.splitlines())) <= 30
    run(*terminal.tmux, "resize-window", "-x", 100, "-y", 24)
    terminal.shows(r"of 32 MiB")

    server.kill()
    terminal.shows(r"Lost tcp://.*still trying")
    server.start()
    assert "Lost" not in terminal.shows(r"Keys +0 in memory")
    terminal.leave_by("q")


def test_it_shows_the_shards_that_answer_and_names_the_one_that_does_not(serve, connect, terminal):
    ports = [free_port(), free_port()]
    shards = ",".join(f"127.0.0.1:{port}" for port in ports)
    first, second = (serve(port=port, shards=shards) for port in ports)
    connect(first.url("rkv")).fill("key", 40, 10)
    kept = first.stat("keys")
    second.kill()
    terminal.start(first.url("rkv"))
    terminal.shows(rf"(?s)1 of 2 shards.*:{first.port} +{kept} .*:{second.port} +no answer")
    second.start()
    terminal.shows(rf"(?s)2 of 2 shards.*:{second.port} +0 ")
    terminal.leave_by("C-c")


def test_it_follows_an_etcd_cluster_through_a_failover_and_the_loss_of_etcd(make_cluster, terminal):
    cluster = make_cluster(2, 1)
    (dead, heir), (other, _) = cluster.replica_group(0), cluster.replica_group(1)
    terminal.start(heir.url("rkv"))
    terminal.shows(rf"(?s)2 of 2 shards.*{dead} +0 .*{other} +0 ")
    dead.kill()
    assert dead.address not in terminal.shows(rf"(?s)2 of 2 shards.*{heir} +0 .*{other} +0 ")
    cluster.etcd.kill()
    terminal.shows(rf"{heir} has no lease")  # since its replica is dead too
    terminal.leave_by("q")


def test_without_a_terminal_it_points_to_stats(serve):
    done = kvctl(serve().url("tcp"), "-t", "60s", "top")
    assert (done.returncode, done.stdout) == (2, b"") and b"kvctl stats" in done.stderr
