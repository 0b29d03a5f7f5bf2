"""A clean stop answers each command that it ran, and runs no other."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from talk import encode

from harness import wait_until

DURABLE = {"durability": "sync", "log_size": "4M"}


def read_all(client):
    replies = []
    with contextlib.suppress(ConnectionError):
        while True:
            replies.append(client.read())
    return replies


def count_after_restart(server, talk):
    server.stop()
    return int(talk(server.start())("get", "n"))


@pytest.mark.parametrize("command", ["incr", "exec"])
def test_a_client_that_streams_is_told_of_every_write(serve_resp, talk, command):
    server = serve_resp(**DURABLE)
    client, other = talk(server), talk(server)
    data = encode("incr", "n")
    if command == "exec":
        data = encode("multi") + data + encode("exec")
    ended = False

    def stream():
        with contextlib.suppress(ConnectionError):
            while not ended:
                client.send(data * 100)

    with ThreadPoolExecutor() as pool:
        pool.submit(stream)
        reading = pool.submit(read_all, client)
        try:
            wait_until(lambda: int(other("get", "n") or 0) > 200, "it is writing")
            server.process.send_signal(signal.SIGTERM)
            replies = reading.result()
        finally:
            ended = True
    counts = [reply for reply in replies if reply not in ("OK", "QUEUED")]
    assert len(counts) == count_after_restart(server, talk)


@pytest.mark.parametrize("size", [10_000, 1 << 20])
def test_a_client_in_the_middle_of_a_pipeline_gets_to_read_its_replies(serve_resp, talk, size):
    server = serve_resp(**DURABLE)
    client, other, value = talk(server), talk(server), bytes(size)
    client("set", "k", value)
    data = encode("incr", "n") + encode("get", "k") + encode("set", "pad", bytes(size // 10))
    client.send(data * (20_000_000 // size))
    wait_until(lambda: other("get", "n"), "some have run")
    server.process.send_signal(signal.SIGTERM)
    assert other.rest() == b""
    client.send(data * (200_000_000 // size))
    replies = read_all(client)
    assert set(replies[1::3]) == {value}
    assert len(replies[::3]) == count_after_restart(server, talk)


def test_a_client_that_never_reads_does_not_keep_the_server_running(serve_resp, talk):
    server = serve_resp(stall_timeout_ms=1000)
    client = talk(server)
    client("set", "k", bytes(20_000_000))
    client.send(encode("get", "k"))
    client.file.readline()
    server.stop()
    assert "closing redis://" in server.log
