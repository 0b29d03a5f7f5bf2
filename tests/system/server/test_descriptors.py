"""Under a low `ulimit -n`, connections leave storage the descriptors that it needs."""

import socket

import pytest

from harness import PATIENCE_S, RkvError, Status, eventually, wait_until
from harness.ports import free_ports

LONG = 2 << 20


@pytest.mark.parametrize("crowded", ["port", "resp_port", "metrics_port", "socket"])
def test_values_are_read_and_written_behind_a_crowd_of_idle_connections(
    serve, connect, cleanup, crowded
):
    redis, metrics = free_ports(2)
    server = serve(
        prefix=["prlimit", "--nofile=256"],
        durability="sync",
        memory="16M",
        resp_port=redis,
        metrics_port=metrics,
        stall_timeout_ms=3_600_000,
    )
    client = connect(server.url("local"))
    client.fill("old", 12, LONG)

    def dial(name):
        link = cleanup.enter_context(
            socket.socket(socket.AF_UNIX if name == "socket" else socket.AF_INET)
        )
        link.settimeout(PATIENCE_S)
        place = server.options[name]
        link.connect(str(place) if name == "socket" else (server.host, place))
        return link

    crowd = [dial(crowded) for _ in range(300)]
    if crowded == "metrics_port":
        assert b" 503 " in crowd[200].recv(4096)
        connect(server.url("local")).ping()
    else:
        assert b"raise its `ulimit -n`" in crowd[-1].recv(4096)
        with pytest.raises(RkvError, match="limit of 256 file descriptors") as caught:
            connect(server.url("tcp"))
        assert caught.value.status == Status.NO_RESOURCES

    assert client.hits("old", 12, LONG) == 12
    client.fill("new", 2, LONG)
    health = dial("metrics_port")
    health.sendall(b"GET /readyz HTTP/1.0\r\n\r\n")
    assert b" 200 " in health.recv(4096)

    for link in crowd:
        link.close()
    eventually(connect, server.url("local"))
    if crowded != "metrics_port":
        wait_until(lambda: server.stat("connections_refused") > 100, "the refusals are counted")


def test_a_limit_that_leaves_no_connection_stops_the_start(serve):
    server = serve(start=False, prefix=["prlimit", "--nofile=100"], durability="sync")
    assert "leaves none for clients" in server.fail_to_start()
