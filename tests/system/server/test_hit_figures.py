"""The server's hits and misses count each read once, however it was made."""

import pytest

from harness import Flag, Kind, Status, wait_until


def figures(server):
    stats = server.stats()
    return int(stats["keyspace_hits"]), int(stats["keyspace_misses"])


def await_figures(server, hits, misses):
    wait_until(lambda: sum(figures(server)) >= hits + misses, "the reads are counted", 20)
    assert figures(server) == (hits, misses)


@pytest.mark.parametrize("when_full", ["evict", "refuse"])
def test_a_client_that_only_misses_is_counted_too(serve, connect, transport, when_full):
    server = serve(when_full=when_full)
    lucky, unlucky = (connect(server.url(transport)) for _ in range(2))
    lucky.fill("key", 100, 10)
    assert lucky.hits("key", 100, 10) == 100
    assert unlucky.hits("absent", 9900, 10) == 0
    lucky.close()
    unlucky.close()
    await_figures(server, 100, 9900)
    one_sided = (0, 0) if transport == "tcp" else (10000, 100)
    assert (server.stat("client_reads"), server.stat("client_hits")) == one_sided


def test_every_kind_of_read_counts_once_and_no_write_does(serve, connect, transport):
    server = serve()
    client = connect(server.url(transport))
    client.put("key", "value")
    client.fill("long", 2, 300_000)
    for key in ("long0", "new"):  # Each first looks whether its key exists.
        client.op(Kind.PUT, key, bytes(70_000), flags=Flag.IF_ABSENT)
    client.op(Kind.INCREMENT, "counter", delta=1)
    client.delete("absent")
    client.ping()
    assert figures(server) == (0, 0)

    version = client.op(Kind.GET, "key").version
    again = client.op(Kind.GET, "key", flags=Flag.IF_CHANGED, version=version)
    assert again.status == Status.UNCHANGED
    assert client.op(Kind.GET, "key", flags=Flag.RANGE, offset=1, length=2).value == b"al"
    assert client.op(Kind.EXISTS, "key").status == Status.OK
    assert client.op(Kind.EXISTS, "absent").status == Status.NOT_FOUND
    assert client.hits("long", 3, 300_000) == 2
    client.ping()  # Any request carries the counts that the server has yet to see.
    assert figures(server) == (6, 2)


def test_a_read_that_ends_as_a_request_counts_once(serve, connect, one_sided):
    server = serve(memory="4M", durability="async")
    client = connect(server.url(one_sided))
    client.fill("key", 300, 30_000)
    assert client.hits("key", 400, 30_000) == 300
    client.ping()
    assert figures(server) == (300, 100)
    assert server.stat("requests_get") > 0


def test_a_local_client_is_counted_while_idle_and_after_a_kill(serve, connect):
    server = serve()
    client = connect(server.url("local"))
    client.fill("key", 100, 10)
    assert client.hits("key", 1000, 10, batch=1) == 100
    assert figures(server) == (100, 900)
    client.kill()
    wait_until(lambda: server.stat("connections") == 1, "the server has let go of it")
    assert figures(server) == (100, 900)


@pytest.mark.rdma
def test_an_rdma_client_that_goes_on_missing_reports_as_it_goes(serve, connect):
    server = serve(when_full="refuse")
    client = connect(server.url("rdma"))
    wait_until(lambda: client.get("absent") or figures(server)[1] >= 20, "its misses are counted")
    assert figures(server)[1] <= client.stats().reads
