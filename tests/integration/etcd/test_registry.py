"""The registry and the admin, against a real etcd."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import PATIENCE_S, Process, RkvError, Status, free_port, program, run, wait_until

LONG_MS = int(PATIENCE_S * 500)
FILES_AND_USER = ("ca_file", "cert_file", "key_file", "user", "password_file")


class Registry(Process):
    """registry_puppet.c lists the calls."""

    def __init__(self, etcd, name="default", **options):
        more = (options.get(f"etcd_{option}") or "" for option in FILES_AND_USER)
        super().__init__([program("registry_puppet"), etcd, name, *more])

    def answer(self):
        status, _, text = self.read_line().partition(" ")
        if int(status):
            raise RkvError(Status(int(status)), text, None)
        return text

    def call(self, verb, *words, timeout_ms=LONG_MS):
        self.write_line(" ".join(map(str, (verb, timeout_ms, *words))))
        return self.answer()

    def order(self, command, kind="order"):
        self.write_line(f"{kind} {command}")
        return json.loads(self.answer())

    def era(self):
        return int(self.call("read").split()[1])

    def presences(self, *addresses):
        return dict(word.split("=") for word in self.call("read", *addresses).split()[2:])

    def found_cluster(self):
        self.call("announce", "a:1", 600, "spare")
        self.order("create")
        assert self.era() == 0
        return self


def fails(status, words, call, *arguments, **options):
    with pytest.raises(RkvError) as failure:
        call(*arguments, **options)
    assert failure.value.status == status, failure.value
    assert words in str(failure.value)
    return str(failure.value)


@pytest.fixture
def registry_of(cleanup):
    def registry_of(options, **changes):
        registry = Registry(**{**options, **changes})
        cleanup.callback(registry.finish)
        registry.answer()
        return registry

    return registry_of


@pytest.fixture
def etcd(make_etcd):
    return make_etcd(election_ms=100)


class Relay(ThreadingHTTPServer):
    """Stands before etcd. `meddle` gets a function that passes the next request on, and gives the
    status and body of the reply, or None to hang up."""

    def __init__(self, port):
        self.meddle = None
        relay = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                path, body = self.path, self.rfile.read(int(self.headers["Content-Length"]))

                def pass_on():
                    connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
                    connection.request("POST", path, body)
                    with connection.getresponse() as reply:
                        return reply.status, reply.read()

                meddle, relay.meddle = relay.meddle, None
                if reply := meddle(pass_on) if meddle else pass_on():
                    self.send_response(reply[0])
                    self.end_headers()
                    self.wfile.write(reply[1])

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"


NOT_NOW = 503, b'{"code": 14, "message": "etcdserver: leader changed"}'


@pytest.fixture
def relay(etcd):
    with Relay(etcd.members[0].port) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.02,)).start()
        yield relay
        relay.shutdown()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"etcd": " , "}, "no etcd URL"),
        ({"etcd": "127.0.0.1:1"}, "is not http://HOST"),
        ({"etcd": "http://127.0.0.1:1/v3"}, "is not http://HOST"),
        ({"etcd": "http://me:hunter2@127.0.0.1:1"}, "no user or password"),
        ({"etcd": ",".join(["http://127.0.0.1:1"] * 10)}, "more than 9"),
        ({"name": "a/b"}, "a cluster's name"),
        ({"name": "n" * 65}, "a cluster's name"),
        ({"etcd_ca_file": __file__}, "does not begin with https://"),
        ({"etcd": "https://127.0.0.1:1", "etcd_ca_file": "/nonexistent"}, "read /nonexistent"),
        ({"etcd_cert_file": __file__}, "go together"),
        ({"etcd_user": "me"}, "go together"),
        ({"etcd_user": "me", "etcd_password_file": "/dev/null"}, "etcd's password: "),
    ],
)
def test_a_mistake_in_the_options_is_named(registry_of, changes, words):
    text = fails(Status.INVALID, words, registry_of, {"etcd": "http://127.0.0.1:1"}, **changes)
    assert "hunter2" not in text


def test_presences_are_read_by_name_or_all_and_only_of_this_cluster(etcd, registry_of):
    registry = registry_of(etcd.options)
    assert registry.call("read") == "0 0"
    for address in ("a:1", "a:11", "[::1]:1"):
        registry.call("announce", address, 600, "spare")
    registry.call("announce", "a:1", 600, "serving")
    registry_of(etcd.options, name="default2").call("announce", "b:1", 600, "spare")
    etcd.ctl("put", "/rdmakv/default/servers/stray:1", "not JSON")
    assert registry.presences() == {"a:1": "serving", "a:11": "spare", "[::1]:1": "spare"}
    assert registry.presences("a:1", "x:1", "a:1") == {"a:1": "serving"}
    more_than_a_transaction_holds = (f"a:{port}" for port in range(2, 200))
    assert registry.presences(*more_than_a_transaction_holds) == {"a:11": "spare"}


def test_a_presence_lasts_while_it_is_renewed(etcd, registry_of):
    registry = registry_of(etcd.options)
    fails(Status.NOT_FOUND, "has ended", registry.call, "renew")
    registry.call("announce", "a:1", 600, "spare")
    registry.call("announce", "a:1", 3, "spare")
    for _ in range(16):
        time.sleep(0.25)
        registry.call("renew")
    assert registry.presences()
    wait_until(lambda: not registry.presences(), "the presence has lapsed")
    fails(Status.NOT_FOUND, "has ended", registry.call, "renew")
    registry.call("announce", "a:1", 600, "spare")
    registry.call("withdraw")
    assert not registry.presences()
    registry.call("withdraw")


def test_announcing_takes_a_new_lease_when_the_old_is_gone(etcd, registry_of):
    registry = registry_of(etcd.options)
    registry.call("announce", "a:1", 600, "spare")
    etcd.ctl("lease", "revoke", etcd.ctl("lease", "list").split()[-1])
    registry.call("announce", "a:1", 600, "waiting")
    registry.call("renew")
    assert registry.presences() == {"a:1": "waiting"}


def test_the_end_of_an_earlier_run_leaves_the_new_presence(etcd, registry_of):
    old, new = registry_of(etcd.options), registry_of(etcd.options)
    old.call("announce", "a:1", 600, "serving")
    new.call("announce", "a:1", 600, "waiting")
    old.call("withdraw")
    assert new.presences() == {"a:1": "waiting"}


def test_of_racing_swaps_exactly_those_that_succeed_count(etcd, registry_of):
    first = registry_of(etcd.options).found_cluster()

    def race(registry):
        won = 0
        for _ in range(40):
            registry.era()
            try:
                registry.call("swap")
                won += 1
            except RkvError as failure:
                assert failure.status == Status.CONDITION_FAILED
        return won

    with ThreadPoolExecutor() as pool:
        won = sum(pool.map(race, [registry_of(etcd.options) for _ in range(3)]))
    fails(Status.CONDITION_FAILED, "changed meanwhile", first.call, "swap")
    assert first.era() == won >= 40


@pytest.mark.parametrize("overtaken", [0, 3])
def test_a_swap_that_is_sent_twice_knows_that_it_won(etcd, relay, registry_of, overtaken):
    other = registry_of(etcd.options).found_cluster()
    registry = registry_of({"etcd": relay.url})

    def lose_the_reply(pass_on):
        pass_on()
        for _ in range(overtaken):
            other.era()
            other.call("swap")
        return NOT_NOW

    registry.era()
    relay.meddle = lose_the_reply
    registry.call("swap")
    assert registry.era() == 1 + overtaken


def test_a_late_twin_replaces_no_newer_presence(relay, registry_of):
    registry, held = registry_of({"etcd": relay.url}), []
    registry.call("announce", "a:1", 600, "spare")
    relay.meddle = lambda pass_on: held.append(pass_on) or NOT_NOW
    registry.call("announce", "a:1", 600, "copying")
    registry.call("announce", "a:1", 600, "following")
    assert held[0]()[0] == 200
    assert registry.presences() == {"a:1": "following"}


def test_an_order_whose_reply_is_lost_has_an_unknown_outcome(relay, registry_of):
    registry = registry_of({"etcd": relay.url})
    registry.call("announce", "a:1", 600, "spare")

    def lose_reply(after):
        def meddle(pass_on):
            reply = pass_on()
            if not after:
                return None
            relay.meddle = lose_reply(after - 1)
            return reply

        return meddle

    relay.meddle = lose_reply(after=2)  # the charter and etcd's alarms are read first
    fails(Status.OUTCOME_UNKNOWN, "may or may not", registry.order, "create")
    assert registry.order("status")["epoch"] == 1


@pytest.mark.parametrize(
    ("reply", "status", "words"),
    [
        ((200, b"<html>"), Status.UNAVAILABLE, "not etcd's"),
        ((502, b"Bad \x1b[2JGateway"), Status.UNAVAILABLE, "HTTP 502: Bad "),
        ((200, b" " * (5 << 20)), Status.UNAVAILABLE, "the reply is over"),
        ((200, b'{"header": {}}'), Status.PROTOCOL, "lacks a part"),
    ],
    ids=["html", "502", "huge", "hollow"],
)
def test_a_reply_that_is_not_etcds_is_an_error(relay, registry_of, reply, status, words):
    registry = registry_of({"etcd": relay.url}).found_cluster()
    relay.meddle = lambda _: reply
    assert "\x1b" not in fails(status, words, registry.era)
    registry.call("swap")
    assert registry.era() == 1


def test_a_damaged_charter_is_reported_and_never_replaced(etcd, registry_of):
    registry = registry_of(etcd.options).found_cluster()
    etcd.ctl("put", "/rdmakv/default/charter", '{"format": 1}')
    fails(Status.CORRUPT, "the cluster config", registry.era)
    fails(Status.CORRUPT, "the cluster config", registry.order, "create")
    fails(Status.CONDITION_FAILED, "changed meanwhile", registry.call, "swap")


def test_a_read_only_client_may_only_look(etcd, registry_of):
    registry = registry_of(etcd.options)
    registry.call("announce", "a:1", 600, "spare")
    fails(Status.DENIED, "read-only", registry.order, "create", kind="look")
    status = registry.order("status", kind="look")
    assert not status["shards"] and status["spares"][0]["address"] == "a:1"


def test_calls_go_on_while_any_one_member_is_dead_or_frozen(make_etcd, registry_of):
    etcd = make_etcd(3)
    registry = registry_of(etcd.options).found_cluster()
    swaps = 0
    for fault, repair in (("freeze", "thaw"), ("kill", "start")):
        for member in etcd.members:
            getattr(member, fault)()
            registry.call("swap")
            swaps += 1
            assert registry.era() == swaps
            registry.call("renew")
            getattr(member, repair)()
            etcd.start()


def test_a_member_without_a_quorum_answers_no_read(make_etcd, registry_of):
    etcd = make_etcd(3)
    registry = registry_of(etcd.options).found_cluster()
    etcd.members[0].kill()
    etcd.members[1].freeze()
    text = fails(Status.UNAVAILABLE, "did not answer", registry.call, "read", timeout_ms=1500)
    assert all(member.url in text for member in etcd.members)
    fails(Status.UNAVAILABLE, "did not answer", registry.order, "status")
    etcd.members[1].thaw()
    assert registry.era() == 0


def test_an_endpoint_of_another_etcd_is_not_believed(etcd, make_etcd, registry_of):
    other = make_etcd(election_ms=100)
    other.members[0].freeze()
    urls = f"http://127.0.0.1:{free_port()},{etcd.endpoints},{other.endpoints}"
    registry = registry_of({"etcd": urls}).found_cluster()
    etcd.kill()
    other.members[0].thaw()
    fails(Status.UNAVAILABLE, "another etcd cluster", registry.era)


def test_tls_proves_both_sides(make_etcd, registry_of):
    etcd, other = (make_etcd(tls=True, election_ms=100) for _ in range(2))
    registry_of(etcd.options).found_cluster()

    def refused(words, **changes):
        fails(Status.UNAVAILABLE, words, registry_of(etcd.options, **changes).era)

    refused("certificate", etcd_ca_file=other.options["etcd_ca_file"])
    refused("certificate", etcd_ca_file=None)
    refused("localhost", etcd=etcd.endpoints.replace("127.0.0.1", "localhost"))
    refused("", etcd_cert_file=None, etcd_key_file=None)
    refused("", **{name: other.options[name] for name in ("etcd_cert_file", "etcd_key_file")})
    refused("key", etcd_key_file=other.options["etcd_key_file"])


@pytest.mark.parametrize("tls", [False, True])
def test_a_user_needs_its_password_and_its_permission(make_etcd, registry_of, folder, tls):
    etcd = make_etcd(auth=True, tls=tls, election_ms=100)
    registry = registry_of(etcd.options).found_cluster()
    registry.call("renew")
    nobody = registry_of(etcd.options, etcd_user=None, etcd_password_file=None)
    fails(Status.DENIED, "--etcd-user", nobody.era)
    (folder / "wrong").write_text("a wrong password\n")
    mistaken = registry_of(etcd.options, etcd_password_file=folder / "wrong")
    assert "wrong" not in fails(Status.DENIED, "authentication failed", mistaken.era)
    etcd.ctl("role", "revoke-permission", "rdmakv", "--prefix=true", "/rdmakv/")
    fails(Status.DENIED, "permission denied", registry.era)
    etcd.ctl("role", "grant-permission", "rdmakv", "--prefix=true", "readwrite", "/rdmakv/default/")
    await_admission(registry)
    registry.call("swap")
    registry.call("withdraw")


def await_admission(registry):
    """After a refusal, a registry rests before it logs in again."""

    def is_admitted():
        registry.write_line(f"read {LONG_MS}")
        return registry.read_line().startswith("0 ")

    wait_until(is_admitted, "etcd admits the user")


def logins(etcd):
    connection = HTTPConnection("127.0.0.1", etcd.members[0].port, timeout=PATIENCE_S)
    connection.request("GET", "/metrics")
    with connection.getresponse() as reply:
        lines = reply.read().decode().splitlines()
    name = 'grpc_server_started_total{grpc_method="Authenticate"'
    return next(int(line.split()[-1]) for line in lines if line.startswith(name))


@pytest.mark.parametrize("kind", ["simple", "jwt"])
def test_an_expired_token_is_replaced_within_the_call(make_etcd, registry_of, folder, kind):
    etcd = make_etcd(auth=True, election_ms=100)
    registry = registry_of(etcd.options).found_cluster()
    flags = {"auth-token-ttl": 2}
    if kind == "jwt":
        key, public = folder / "jwt.key", folder / "jwt.pub"
        run("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", key)
        run("openssl", "ec", "-in", key, "-pubout", "-out", public)
        flags = {"auth-token": f"jwt,pub-key={public},priv-key={key},sign-method=ES256,ttl=2s"}
    etcd.kill()
    etcd.members[0].flags.update(flags)
    etcd.start()
    assert registry.era() == 0
    before = logins(etcd)
    time.sleep(4)
    registry.call("swap")
    assert logins(etcd) > before
    assert registry.era() == 1


def test_a_new_password_needs_no_restart_and_a_wrong_one_is_not_hammered(make_etcd, registry_of):
    etcd = make_etcd(auth=True, election_ms=100)
    registry = registry_of(etcd.options).found_cluster()
    etcd.ctl("user", "delete", "rdmakv")
    etcd.ctl("user", "add", "rdmakv:another password")
    etcd.ctl("user", "grant-role", "rdmakv", "rdmakv")
    before, began = logins(etcd), time.monotonic()
    for _ in range(100):
        fails(Status.DENIED, "authentication failed", registry.era)
    assert logins(etcd) - before <= time.monotonic() - began + 1
    etcd.options["etcd_password_file"].write_text("another password\r\nignored\n")
    await_admission(registry)


def test_authentication_may_be_turned_on_and_off_under_a_running_server(make_etcd, registry_of):
    etcd = make_etcd(auth=True, election_ms=100)
    registry = registry_of(etcd.options).found_cluster()
    for era, switch in enumerate(("disable", "enable", "disable"), 1):
        etcd.ctl("auth", switch)
        registry.call("swap")
        registry.call("renew")
        assert registry.era() == era
        assert registry_of(etcd.options).era() == era
