"""Members whose etcd demands TLS and a user, and whose peers demand a secret."""

import pytest

from harness import kvctl, wait_until
from harness.etcd import PASSWORD

SECRET = "a secret of the members"


@pytest.fixture
def guarded(make_etcd):
    return make_etcd(tls=True, auth=True)


def test_a_failover_goes_through_with_every_guard_up(guarded, make_cluster, folder, monkeypatch):
    secret = folder / "secret"
    secret.touch(0o600)
    secret.write_text(SECRET + "\n")
    monkeypatch.setenv("RDMAKV_SECRET_FILE", str(secret))
    cluster = make_cluster(1, 1, etcd=guarded, secret_file=secret, log_level="debug")
    primary, replica = cluster.replica_group()
    assert kvctl(cluster.url(), "-t", "60s", "put", "a-private-key", "its value").returncode == 0

    # etcd forgets its tokens as it restarts.
    guarded.kill()
    guarded.start()
    cluster.settle()
    primary, replica = cluster.replica_group()
    primary.kill()
    cluster.await_entry(replica, role="primary", state="serving")
    assert kvctl(cluster.url(), "-t", "60s", "get", "a-private-key").stdout == b"its value"

    password = guarded.options["etcd_password_file"].read_text().strip()
    told = guarded.ctl("get", "--prefix", "") + cluster.logs(1 << 20) + str(replica.stats())
    assert not any(word in told for word in (SECRET, password, "a-private-key", "its value"))


def test_a_refused_member_says_why_and_joins_once_it_is_put_right(guarded, make_cluster, folder):
    password = folder / "password"
    password.write_text("mistaken\n")
    cluster = make_cluster(etcd=guarded, create=False, etcd_password_file=password)
    (member,) = cluster.members
    wait_until(lambda: "authentication failed" in member.log, "it logs the refusal")
    done = cluster.try_ctl("status")
    assert done.returncode == 2 and "authentication failed" in done.stderr
    # As a Windows editor saves it.
    password.write_bytes(f"\ufeff# etcd\r\n{PASSWORD} \r\n".encode("utf-16-le"))
    cluster.await_status(lambda status: status["spares"], "it has registered")
    cluster.create()
    assert kvctl(cluster.url(), "-t", "60s", "put", "a", "b").returncode == 0


def test_a_member_does_not_trust_an_unknown_certificate(guarded, make_cluster):
    cluster = make_cluster(etcd=guarded, create=False, etcd_ca_file=None)
    wait_until(lambda: "certificate" in cluster.members[0].log, "it logs its distrust")
    assert "certificate" in cluster.try_ctl("create").stderr
    assert not guarded.ctl("get", "--prefix", "/rdmakv/")


def test_a_primary_whose_rights_are_taken_away_says_so_and_serves_on(guarded, make_cluster):
    cluster = make_cluster(etcd=guarded)
    (member,) = cluster.members
    assert kvctl(cluster.url(), "-t", "60s", "put", "a", "b").returncode == 0
    guarded.ctl("user", "revoke-role", "rdmakv", "rdmakv")
    wait_until(lambda: member.stats()["cluster_etcd"] == "unreachable", "it is refused")
    wait_until(lambda: "permission denied" in member.log, "it logs why")
    assert kvctl(cluster.url(), "-t", "60s", "get", "a").stdout == b"b"
    guarded.ctl("user", "grant-role", "rdmakv", "rdmakv")
    wait_until(lambda: member.stats()["cluster_etcd"] == "reachable", "it is let in again")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"etcd_ca_file": "/nonexistent"}, "/nonexistent"),
        ({"etcd_cert_file": __file__}, "--etcd-key-file"),
        ({"etcd_user": "me"}, "--etcd-password-file"),
        ({"etcd": "http://127.0.0.1:1", "etcd_ca_file": __file__}, "https://"),
        ({"etcd": "https://me:hunter2@127.0.0.1:1"}, "no user or password"),
    ],
)
def test_a_mistake_in_the_settings_stops_the_start(serve, options, words):
    options = {"etcd": "https://127.0.0.1:1", "durability": "sync", "log_size": "16M", **options}
    log = serve(start=False, **options).fail_to_start(2)
    assert words in log and "hunter2" not in log
