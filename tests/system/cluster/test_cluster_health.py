"""What /readyz, ping, the doctor, the log and `cluster status` say of a cluster in trouble."""

import json
import re
import time
import urllib.error
import urllib.request

from harness import Etcd, entry_of, free_port, kvctl, run, wait_until
from harness.etcd import USER


def readyz(member):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        page = direct.open(f"http://127.0.0.1:{member.options['metrics_port']}/readyz")
    except urllib.error.HTTPError as error:
        page = error
    with page:
        return page.status, page.read().decode()


def watched(make_cluster, servers, replicas, lease_ms=500, **options):
    cluster = make_cluster(0, create=False, **options)
    for _ in range(servers):
        cluster.add_member(metrics_port=free_port())
    return cluster.create(replicas, lease_ms)


def said(url, *words):
    """The exit status, and all that it printed."""
    done = kvctl(url, *words)
    return done.returncode, (done.stdout + done.stderr).decode()


def findings(url):
    """The doctor's lines about the cluster."""
    return "\n".join(re.findall(r"^\w+ +(?:member|cluster) .*", said(url, "doctor")[1], re.M))


def test_without_etcd_everything_says_what_is_served(make_cluster):
    cluster = watched(make_cluster, 2, 1)
    primary, replica = cluster.replica_group()
    wait_until(lambda: all(readyz(m) == (200, "ready\n") for m in cluster.members), "all are ready")
    assert re.fullmatch(r"(ok .*\n?){3}", findings(cluster.url()))

    cluster.etcd.kill()
    time.sleep(1.5)  # three leases
    for member in cluster.members:
        wait_until(lambda m=member: "etcd" in m.stats()["cluster_trouble"], "it misses etcd")
        wait_until(lambda m=member: readyz(m)[0] == 200, "it is ready all the same")
    status, text = said(cluster.url(), "cluster", "status")
    assert status == 2 and cluster.etcd.endpoints in text and "down" not in text
    assert re.search(r"^FAIL +cluster .*etcd", findings(cluster.url()), re.M)

    replica.kill()
    replica.start()
    for member in cluster.members:
        wait_until(lambda m=member: readyz(m)[0] == 503, "it is not ready")
        wait_until(lambda m=member: cluster.etcd.endpoints in readyz(m)[1], "it names etcd")
    wait_until(lambda: "refuses every read and write" in primary.log, "it logs the outage")
    status, text = said(cluster.url(), "-t", "1s", "ping")
    assert status == 2 and cluster.etcd.endpoints in text and "down" not in text
    assert re.fullmatch(r"(FAIL .*etcd.*\n?){3}", findings(cluster.url()))

    cluster.etcd.start()
    wait_until(lambda: all(readyz(m)[0] == 200 for m in cluster.members), "all are ready again")
    wait_until(lambda: "serving shard 1 again" in primary.log, "it logs the recovery")


def test_status_names_a_lost_quorum(make_cluster, make_etcd):
    cluster = make_cluster(etcd=make_etcd(2))
    cluster.etcd.members[1].kill()
    wait_until(lambda: "quorum" in said(cluster.url(), "cluster", "status")[1], "it says why")


def test_status_names_a_gateway_that_is_off(make_cluster, folder, cleanup):
    etcd = Etcd(folder / "etcd")
    cleanup.callback(etcd.kill)
    etcd.members[0].flags["enable-grpc-gateway"] = "false"
    cluster = make_cluster(etcd=etcd.start(), create=False)
    status, text = said(cluster.url(), "cluster", "status")
    assert status == 2 and "--enable-grpc-gateway=true" in text
    wait_until(lambda: "--enable-grpc-gateway=true" in cluster.members[0].log, "it logs the cause")


def require_unregistered(cluster, member, cause):
    entry = cluster.await_entry(member, state="unregistered")
    wait_until(lambda: cause in entry_of(cluster.status(), member)["trouble"], f"{entry} says why")
    status, text = said(cluster.url(), "cluster", "status", "--wait", "200ms")
    assert status == 1 and cause in text and "down" not in text
    assert re.search(rf"^FAIL +cluster .*{cause}", findings(cluster.url()), re.M)


def test_status_names_a_full_etcd_and_calls_no_running_server_down(make_cluster):
    cluster = make_cluster(1, 1)
    replica = cluster.replica_group()[1]
    cluster.etcd.kill()
    cluster.etcd.members[0].flags["quota-backend-bytes"] = 1
    cluster.etcd.start()
    run("etcdctl", f"--endpoints={cluster.etcd.endpoints}", "put", "one", "more", check=False)
    status = cluster.await_status(lambda status: status["etcd_trouble"], "etcd is full")
    assert "out of space" in status["etcd_trouble"] and not status["healthy"]
    assert "out of space" in cluster.try_ctl("failover", replica.address).stderr
    replica.stop()
    replica.start()
    require_unregistered(cluster, replica, "out of space")


def test_status_names_a_user_that_may_not_write(make_cluster, make_etcd):
    etcd = make_etcd(auth=True)
    cluster = make_cluster(1, 1, etcd=etcd)
    replica = cluster.replica_group()[1]
    replica.stop()
    etcd.ctl("role", "grant-permission", USER, "--prefix=true", "read", "/rdmakv/")
    replica.start()
    require_unregistered(cluster, replica, "permission denied")


def test_status_names_a_server_that_etcd_refuses(make_cluster, make_etcd, folder):
    cluster = make_cluster(1, 1, etcd=make_etcd(auth=True))
    primary, replica = cluster.replica_group()
    replica.stop()
    (folder / "mistaken").write_text("mistaken\n")
    replica.options["etcd_password_file"] = folder / "mistaken"
    replica.start()

    def entry():
        return entry_of(cluster.try_status(primary), replica)

    wait_until(lambda: "authentication failed" in entry()["trouble"], "it names the cause")
    assert entry()["state"] == "unregistered"


def test_a_replica_is_not_ready_while_it_copies(make_cluster, namespaces, attach):
    cluster = make_cluster(network=namespaces, lease_ms=5000)
    primary, replica = cluster.members[0], cluster.add_member(metrics_port=free_port())
    attach(cluster, "tcp", primary).fill("key", 300, 20_000)
    cluster.await_registered()

    def readiness():
        place = f"{replica.host}:{replica.options['metrics_port']}"
        fetch = f"import http.client as h; c = h.HTTPConnection({place!r}); "
        fetch += "c.request('GET', '/readyz'); r = c.getresponse(); print(r.status, r.read())"
        return replica.machine.run("/usr/bin/python3", "-c", fetch).stdout

    with namespaces.rationed(3 << 20, primary.machine, replica.machine) as is_spent:
        cluster.ctl("add", "--to", 1, replica.address, "--no-wait")
        wait_until(is_spent, "half of the copy has arrived")
        cluster.await_entry(replica, state="copying")
        assert re.match(r"503 .*still copying", readiness())
    cluster.settle()
    assert readiness().startswith("200 ")


def test_a_wait_for_the_status_fails_while_a_replica_is_down(make_cluster):
    cluster = make_cluster(1, 2)
    _, replica, other = cluster.replica_group()
    replica.stop()
    cluster.await_entry(replica, alive=False, in_sync=False)
    status, text = said(cluster.url(), "cluster", "status", "--wait", "300ms")
    assert status == 1 and f"degraded: the replica {replica} is down" in text
    assert re.search(rf"^FAIL +cluster .*{replica} is down", findings(cluster.url()), re.M)
    cluster.ctl("failover", other.address)  # which does not need it
    replica.start()
    assert said(cluster.url(), "cluster", "status", "--wait", "60s")[0] == 0


def test_a_replica_that_has_a_whole_copy_is_not_said_to_be_copying(make_cluster):
    cluster = make_cluster(1, 1, lease_ms=10000)
    primary, replica = cluster.replica_group()
    primary.kill()
    status = cluster.await_status(
        lambda s: entry_of(s, replica)["trouble"], "it misses the primary"
    )
    assert entry_of(status, replica)["in_sync"]
    assert f"the link to the primary {primary}" in entry_of(status, replica)["trouble"]
    assert "copying" not in json.dumps(status) + replica.log


def test_what_etcd_holds_stays_text_in_a_terminal(make_cluster):
    cluster = make_cluster(1, 1)
    replica = cluster.replica_group()[1]
    key = f"/rdmakv/default/servers/{replica.address}"
    presence = json.loads(cluster.etcd.ctl("get", "--print-value-only", key))
    replica.stop()
    presence.update(state="a\x1b[2J\u009b2J", trouble="b\nforged\r\x07\u009b2J\x7f")
    cluster.etcd.ctl("put", key, json.dumps(presence))
    cluster.await_entry(replica, alive=True, in_sync=False)
    status = ("cluster", "status")
    for words in (status, (*status, "--json"), (*status, "--wait", "200ms"), ("doctor",)):
        text = said(cluster.url(), *words)[1]
        assert "forged" in text and "\nforged" not in text
        assert text.replace("\n", "").isprintable()
