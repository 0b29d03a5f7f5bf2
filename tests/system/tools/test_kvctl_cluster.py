"""kvctl on a cluster with a real etcd."""

import json
import re

import pytest

from harness import PATIENCE_S, Process, entry_of, kvctl, program, wait_until

KEYS = {f"key{i}": f"value{i}" for i in range(500)}
LINES = "".join(json.dumps({"key": key, "value": KEYS[key]}) + "\n" for key in KEYS).encode()


class Shell:
    """shell("get", "key") gives standard output, and requires the exit status."""

    def __init__(self, cluster, url=None):
        self.cluster, self.url = cluster, url

    def __call__(self, *words, stdin=b"", status=0):
        url = self.url or self.cluster.url()
        done = kvctl(url, "-t", f"{PATIENCE_S / 2:.0f}s", *words, stdin=stdin)
        assert done.returncode == status, (done.stdout, done.stderr)
        self.stderr = done.stderr.decode()
        return done.stdout.decode()

    def error(self, *words, status=2):
        self(*words, status=status)
        return self.stderr

    def order(self, *words):
        """The status that it ends with."""
        return json.loads(self("cluster", *words, "--json"))

    def fill(self):
        self("load", stdin=LINES)
        return self

    def contents(self):
        records = [json.loads(line) for line in self("dump").splitlines()]
        return {record["key"]: record["value"] for record in records if "key" in record}


def groups(status):
    """Each shard's addresses, its primary first."""
    ordered = (sorted(s["members"], key=lambda m: m["role"]) for s in status["shards"])
    return [[member["address"] for member in members] for members in ordered]


def slots(status):
    return {shard["id"]: shard["slots"] for shard in status["shards"]}


def spare(cluster):
    member = cluster.add_member()
    cluster.await_registered()
    return member


def test_help_lists_every_action_and_needs_no_server(folder):
    for words in (("help", "cluster"), ("cluster", "--help")):
        done = kvctl(f"local://{folder}/absent", *words)
        text = done.stdout.decode()
        assert done.returncode == 0 and max(map(len, text.splitlines())) <= 100
        for action in ("create", "status", "add", "remove", "rebalance", "failover", "--no-wait"):
            assert f"  {action} " in text


def test_a_server_without_etcd_says_what_it_lacks(ctl):
    assert "--etcd" in ctl.error("cluster", "status")


def test_create_takes_the_spares_and_returns_once_they_serve(make_cluster):
    cluster = make_cluster(2, 1, create=False)
    cluster.await_registered()
    shell = Shell(cluster, cluster.members[3].url("tcp"))
    text = shell("cluster", "status")
    assert "no cluster yet" in text and text.count(" spare ") >= 4
    assert shell("ping") == "pong\n"
    assert "kvctl cluster create" in shell.error("-t", "1s", "put", "a", "b")
    assert "no cluster yet" in shell.error("cluster", "rebalance")
    assert "4 servers cannot be divided" in shell.error("cluster", "create", "--replicas", 2)
    assert "no cluster yet" in shell.error("cluster", "status", "--wait", "300ms", status=1)

    assert "2 shards" in shell("cluster", "create", "--replicas", 1, "--lease-ms", 1200)
    status = shell.order("status")
    assert status["lease_ms"] == 1200 and not status["spares"]
    assert slots(status) == {1: "0-8191", 2: "8192-16383"}
    cluster.settle()
    text = shell("cluster", "status")
    assert re.match(r"epoch \d+, lease 1200 ms, settled\n", text)
    for primary, replica in groups(cluster.status()):
        assert re.search(rf"{primary} +primary +yes +0 +serving\n +{replica} +replica +yes", text)
    assert shell.fill().contents() == KEYS


def test_a_mistake_is_named_and_changes_nothing(make_cluster):
    cluster = make_cluster()
    shell, only = Shell(cluster), cluster.members[0].address
    before = cluster.etcd.ctl("get", "/rdmakv/default/charter")
    for words, cause in [
        ((), "ACTION"),
        (("destroy",), "is not create, status"),
        (("create",), "exists already"),
        (("create", "--replicas", "many"), "from 0 to 4"),
        (("status", "--replicas", 1), "write `status`"),
        (("status", "--fast"), "kvctl help cluster"),
        (("add", "127.0.0.1:1"), "is not registered"),
        (("add", "a:1 --force"), "is not one word"),
        (("add", *(f"{'h' * 200}:{port}" for port in range(1, 30))), "over 4000 bytes"),
        (("add", "--to", 7, only), "no shard 7"),
        (("remove", only), "remove --shard 1"),
        (("remove", "--shard", 1), "is the last"),
        (("rebalance", "--slots", "9-1", "--to", 1), "FIRST-LAST"),
        (("failover", only, "--force"), "not needed"),
    ]:
        assert cause in shell.error("cluster", *words)
    assert cluster.etcd.ctl("get", "/rdmakv/default/charter") == before


def test_a_cluster_grows_and_shrinks_with_its_keys(make_cluster):
    cluster = make_cluster()
    shell = Shell(cluster).fill()
    first, second, third = cluster.members[0], spare(cluster), spare(cluster)
    status = shell.order("add", second.address, third.address)
    assert status["settled"] and groups(status)[1] == [second.address, third.address]
    assert slots(status) == {1: "0-16383", 2: ""}

    assert slots(shell.order("rebalance")) == {1: "0-8191", 2: "8192-16383"}
    assert shell.contents() == KEYS
    assert shell("cluster", "rebalance") == "no slot needs to move\n"
    status = shell.order("rebalance", "--slots", "100-199", "--to", 2)
    assert slots(status) == {1: "0-99 200-8191", 2: "100-199 8192-16383"}

    status = shell.order("remove", "--shard", 1)
    assert slots(status) == {2: "0-16383"} and entry_of(status, first)["role"] == "spare"
    cluster.await_entry(first, keys=0)
    cluster.await_status(lambda status: entry_of(status, third)["keys"] > 450, "it counts its keys")
    first.stop()
    second.kill()
    cluster.await_entry(third, role="primary", state="serving")
    assert shell.contents() == KEYS


def test_a_replica_is_added_and_promoted_and_the_primary_removed(make_cluster):
    cluster = make_cluster()
    shell = Shell(cluster).fill()
    old, new = cluster.members[0], spare(cluster)
    assert entry_of(shell.order("add", "--to", 1, new.address), new)["in_sync"]
    assert groups(shell.order("failover", new.address)) == [[new.address, old.address]]
    assert "remains" in shell("cluster", "failover", new.address)
    shell("put", "later", "write")

    assert "would have no replica" in shell.error("cluster", "remove", new.address)
    text = shell("cluster", "remove", new.address, "--replicas", 0)
    assert f"over to {old.address}" in text and f"removed {new.address}" in text
    assert groups(cluster.status()) == [[old.address]]
    assert shell.contents() == {**KEYS, "later": "write"}

    shell("del", "later")
    shell("cluster", "add", "--to", 1, new.address)
    shell("cluster", "failover", new.address)
    assert shell.contents() == KEYS


def test_only_force_promotes_a_replica_that_lacks_writes(make_cluster):
    cluster = make_cluster(1, 1, min_copies=1)
    primary, replica = cluster.replica_group()
    shell = Shell(cluster).fill()
    replica.kill()
    shell("put", "lost", "write")
    cluster.await_entry(replica, alive=False)
    text = shell("cluster", "status")
    assert f"degraded: the replica {replica} is down" in text
    assert re.search(rf"{replica} +replica +no +- +down", text)
    assert "not running" in shell.error("cluster", "failover", replica.address)
    primary.kill()
    replica.start()
    cluster.await_entry(primary, alive=False)
    cluster.await_entry(replica, alive=True)

    assert f"{primary} is down" in shell.error("cluster", "status", "--wait", "1s", status=1)
    assert "--force" in shell.error("cluster", "failover", replica.address)
    assert "are lost" in shell("cluster", "failover", replica.address, "--force")
    assert shell.contents() == KEYS


def test_a_move_that_is_held_up_shows_why_and_can_be_cancelled(make_cluster, cleanup):
    cluster = make_cluster(2, lease_ms=3000)
    giver, taker = cluster.members
    shell = Shell(cluster, taker.url("tcp")).fill()
    before = slots(cluster.status())
    # Frozen, it stays registered for long enough that the move is accepted.
    giver.freeze()
    Shell(cluster, taker.url("tcp") + "/alone")(
        "cluster", "rebalance", "--slots", "0-999", "--to", 2, "--no-wait"
    )
    assert "going to 9192" in shell("cluster", "status")
    waiter = Process([program("kvctl"), "-s", shell.url, "cluster", "status", "--wait", "2m"])
    cleanup.callback(waiter.close)
    assert re.match(rf"kvctl: waiting: .*({giver}|1000 slots)", waiter.read_line())

    assert "not settled" in shell.error("cluster", "rebalance", "--cancel", "--wait", 0, status=1)
    giver.thaw()
    assert "settled\n" in waiter.finish()
    assert slots(cluster.status()) == before
    assert shell.contents() == KEYS


def test_without_etcd_it_says_so_and_a_wait_outlasts_that(make_cluster, cleanup):
    cluster = make_cluster(create=False)
    cluster.await_registered()
    shell = Shell(cluster)
    waiter = Process([program("kvctl"), "-s", cluster.url(), "cluster", "status", "--wait", "2m"])
    cleanup.callback(waiter.close)
    assert "no cluster yet" in waiter.read_line()
    cluster.etcd.kill()
    assert cluster.etcd.endpoints in shell.error("cluster", "create")
    wait_until(lambda: "etcd did not answer" in waiter.read_line(), "the waiter misses etcd")
    cluster.etcd.start()
    cluster.create()
    assert "settled\n" in waiter.finish()


def test_a_read_only_client_may_only_look(make_cluster, folder, monkeypatch):
    for name in ("writer", "reader"):
        (folder / name).write_text(f"the secret of a {name}\n")
    monkeypatch.setenv("RDMAKV_SECRET_FILE", str(folder / "reader"))
    cluster = make_cluster(
        1, 1, secret_file=folder / "writer", read_only_secret_file=folder / "reader"
    )
    shell = Shell(cluster)
    assert shell.order("status")["shards"]
    assert "read-only" in shell.error("cluster", "failover", cluster.replica_group()[1].address)


def test_answers_are_framed_when_commands_come_by_line(make_cluster):
    script = b"cluster status\ncluster status --json\ncluster rebalance\ncluster destroy\n"
    lines = Shell(make_cluster())(stdin=script, status=2).splitlines()
    assert [line.split()[0] for line in lines if not line.startswith("item ")] == [
        *["ok"] * 3,
        "error",
    ]
    assert json.loads(json.loads(lines[lines.index("ok") + 1].removeprefix("item ")))["settled"]


@pytest.mark.parametrize("scheme", ["tcp", "rkv"])
def test_the_other_commands_cover_the_cluster_from_a_replicas_address(make_cluster, scheme):
    cluster = make_cluster(2, 1, min_copies=1)
    (dead, heir), (primary, replica) = cluster.replica_group(0), cluster.replica_group(1)
    shell = Shell(cluster, replica.url(scheme)).fill()
    dead.kill()
    assert shell("mget", *KEYS) == "".join(f"{key} ok {KEYS[key]}\n" for key in KEYS)
    assert shell("scan", "--keys-only").split() == sorted(KEYS)
    assert shell("ping") == "pong\n"
    addresses = shell("stats", "shard1.address", "shard2.address").split()[1::2]
    assert addresses == [heir.address, primary.address]
    alone = Shell(cluster, replica.url(scheme) + "/alone")
    assert alone("stats", "cluster_role") == "cluster_role replica\n"
    paths = shell("backup").splitlines()
    assert len(paths) == 2 and str(heir.data_dir) in paths[0] and str(primary.data_dir) in paths[1]
    shell("flush")
    shell("cluster", "failover", replica.address)
    assert shell.contents() == {}
