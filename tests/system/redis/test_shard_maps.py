"""Static shards whose maps disagree never both take writes for a slot."""

import pytest
from talk import Error

from harness import RkvError, wait_until

# These keys are in the slots 3300, 7365 and 12182.
LOW, MIDDLE, HIGH = "b", "c", "foo"


def address(server):
    return f"127.0.0.1:{server.port}"


@pytest.fixture
def servers(serve_resp):
    return [serve_resp(start=False, memory="8M", threads=1) for _ in range(3)]


def start(server, *shards):
    """Each shard is a server, or a server and its slots."""
    server.options["shards"] = ",".join(
        f"{address(one[0])} slots {one[1]}" if isinstance(one, tuple) else address(one)
        for one in shards
    )
    return server.start()


def refusal(reply):
    assert isinstance(reply, Error) and reply.text.startswith("CLUSTERDOWN "), reply
    return reply.text


@pytest.mark.parametrize("guarded", [False, True], ids=["open", "secret"])
def test_shards_in_another_order_refuse_and_say_why(servers, talk, folder, guarded):
    a, b, _ = servers
    secret = folder / "secret"
    secret.write_text("a-long-secret-of-the-cluster\n")
    secret.chmod(0o600)
    for server in (a, b):
        server.options["secret_file"] = secret if guarded else None

    def enter(server):
        client = talk(server)
        assert not guarded or client("auth", secret.read_text().strip()) == "OK"
        return client

    first = enter(start(a, a, b))
    assert first("set", LOW, 1) == "OK"
    assert first.pipeline([("multi",), ("set", LOW, 2)]) == ["OK", "QUEUED"]
    second = enter(start(b, b, a))
    text = refusal(second("set", LOW, 3))
    assert f"{address(b)} and {address(a)} both claim the slots 0-8191" in text
    assert all(f"{address(server)} slots 8192-16383" in text for server in (a, b))
    assert refusal(second("get", LOW)) == refusal(second("ping")) == text
    assert b"cluster_state:fail" in second("cluster", "info")
    wait_until(lambda: "both claim" in a.log, "the first has noticed")
    assert "both claim" in refusal(first("exec")) and "both claim" in b.log

    b.stop()
    start(b, a, b)
    wait_until(lambda: first("get", LOW) == b"1", "it serves again")
    assert enter(b)("set", HIGH, 1) == "OK"


def test_a_native_client_of_one_server_is_refused_too(servers, connect):
    a, b, _ = servers
    connect(start(a, a, b).url("local")).put(LOW, "kept")
    start(b, b, a)
    wait_until(lambda: "both claim" in a.log, "the first has noticed")
    for server in (a, b):
        for url in (server.url("local"), server.url("tcp") + "/alone"):
            for value in ("short", "long" * 50_000):
                with pytest.raises(RkvError, match="both claim the slots 0-8191"):
                    connect(url).put(LOW, value)
    assert connect(a.url("local")).get(LOW) == b"kept"


def test_only_the_slots_that_both_claim_are_refused(servers, talk):
    a, b, _ = servers
    first = talk(start(a, a, b))
    second = talk(start(b, (a, "0-4999"), (b, "5000-16383")))
    assert "the slots 5000-8191" in refusal(second("set", MIDDLE, 1))
    assert (first("set", LOW, 1), second("set", HIGH, 1)) == ("OK", "OK")


@pytest.mark.parametrize("kind", ["other list", "no list"])
def test_a_server_that_does_not_list_the_first_is_found_by_it(servers, talk, kind):
    a, b, c = servers
    first = talk(start(a, a, b))
    second = talk(start(b, b, c) if kind == "other list" else b.start())
    assert second("set", LOW, 1) == "OK"
    wait_until(lambda: first("set", LOW, 2) != "OK", "the first gives way")
    assert address(b) in refusal(first("set", LOW, 2))
    b.kill()
    wait_until(lambda: first("set", LOW, 3) == "OK", "a shard that is down stops no other")


def test_rivals_that_list_only_a_third_shard_in_common_are_found(servers, talk):
    a, b, c = servers
    start(a, a, b)
    start(b, a, b)
    newcomer = talk(start(c, c, b))
    assert f"{address(c)} and {address(a)}" in refusal(newcomer("set", LOW, 1))
    assert (talk(a)("set", LOW, 1), talk(b)("set", HIGH, 1)) == ("OK", "OK")
    a.stop()
    wait_until(lambda: newcomer("set", LOW, 1) == "OK", "it has only moved")


def test_two_servers_that_take_themselves_for_one_shard_are_found(servers, talk):
    a, b, _ = servers
    b.options["shard_self"] = address(a)
    start(b, a, b)
    assert "--shard-self" in refusal(talk(start(a, a, b))("set", LOW, 1))


def test_a_shard_that_is_renamed_is_not_its_own_rival(servers, talk):
    a, b, _ = servers
    start(b, a, b)
    a.options["shards"] = f"localhost:{a.port},{address(b)}"
    assert talk(a.start())("set", LOW, 1) == "OK"


def test_a_silent_shard_stops_no_other_and_is_compared_when_it_answers(servers, talk):
    a, b, _ = servers
    start(b, b, a).freeze()
    first = talk(start(a, a, b))
    assert first("set", LOW, 1) == "OK"
    b.thaw()
    wait_until(lambda: first("set", LOW, 1) != "OK", "it has compared their maps")


def test_a_write_that_comes_as_a_shard_starts_waits_for_the_comparison(servers, talk):
    a, b, _ = servers
    start(a, a, b)
    b.options["shards"] = f"{address(b)},{address(a)}"
    a.freeze()
    b._spawn()

    def try_to_connect():
        try:
            return talk(b)
        except ConnectionRefusedError:
            return None

    client = wait_until(try_to_connect, "it listens")
    client.send(b"set b 1\r\n")
    a.thaw()
    assert "both claim" in refusal(client.read())
