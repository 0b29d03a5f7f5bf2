"""What was read outlives a flood, however it was read."""

import pytest

from harness import wait_until

BLOCK = 4000


def flood(server, client, prefix="flood"):
    """Writes more than the arena holds, so that each block which was not read goes."""
    client.fill(prefix, server.stat("arena_bytes") * 5 // 4 // BLOCK, BLOCK, batch=256)


def await_reports(server, transport, hits):
    """A report over RDMA may still be on its way when the call has returned."""
    if transport == "rdma":
        wait_until(lambda: server.stat("client_hits") >= hits, "the hits are reported", 20)


@pytest.mark.parametrize(("count", "batch"), [(100, 1), (1000, 100)])
def test_what_an_idle_client_has_read_outlives_a_flood(serve, connect, transport, count, batch):
    server = serve(memory="16M")
    reader, writer = connect(server.url(transport)), connect(server.url("local"))
    writer.fill("read", count, BLOCK)
    writer.fill("unread", 100, BLOCK)
    assert reader.hits("read", count, BLOCK, batch=batch) == count
    await_reports(server, transport, count)
    flood(server, writer)
    assert (writer.hits("read", count, BLOCK), writer.hits("unread", 100, BLOCK)) == (count, 0)


def test_so_does_what_a_killed_local_client_has_read(serve, connect):
    server = serve(memory="8M")
    reader, writer = connect(server.url("local")), connect(server.url("local"))
    writer.fill("read", 100, BLOCK)
    assert reader.hits("read", 100, BLOCK) == 100
    reader.kill()
    wait_until(lambda: server.stat("connections") == 2, "the server has let go of it")
    flood(server, writer)
    assert writer.hits("read", 100, BLOCK) == 100
