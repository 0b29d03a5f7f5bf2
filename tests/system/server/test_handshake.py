"""A connection's first frames: the server's proof, the versions, and the wrong port."""

import contextlib
import socket
import subprocess

import pytest

from harness import PATIENCE_S, RkvError, Status, kvctl, program, run, wait_until, wire
from harness.ports import free_ports

SECRET = b"correct-horse-battery-staple"


@pytest.fixture
def secret_file(folder):
    (folder / "secret").write_bytes(SECRET)
    return folder / "secret"


@pytest.fixture
def mock(cleanup):
    """mock(*words) starts kvctl, and gives the server's end of its connection and its HELLO."""

    def mock(*words):
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(PATIENCE_S)
        url = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        command = [program("kvctl"), "-s", url, "-t", "60s", *map(str, words)]
        client = cleanup.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        cleanup.callback(client.kill)
        connection = cleanup.enter_context(wire.RawConnection.accepted(listener))
        return client, connection, connection.receive()

    return mock


def challenge(version=wire.VERSION):
    return wire.frame(wire.HELLO, b"c" * 32, status=Status.DENIED, version=version)


def test_a_client_with_a_secret_sends_nothing_to_a_server_without(
    serve, connect, secret_file, transport
):
    server = serve()
    for url in (server.url(transport), server.url("rkv")):
        with pytest.raises(RkvError, match="did not prove that it knows the secret") as caught:
            connect(url, prefix=["env", f"RDMAKV_SECRET_FILE={secret_file}"])
        assert caught.value.status == Status.DENIED


FORGERIES = {
    "another secret": lambda hello: wire.prove(b"guess", "tcp", hello.data[16:], "rdmakv server"),
    "another transport": lambda hello: wire.prove(
        SECRET, "local", hello.data[16:], "rdmakv server"
    ),
    "an earlier connection": lambda _: wire.prove(SECRET, "tcp", bytes(32), "rdmakv server"),
    "a client's proof": lambda hello: wire.prove(SECRET, "tcp", hello.data[16:]),
    "an echo": lambda hello: hello.key,
    "nothing": lambda _: b"",
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_server_whose_proof_is_wrong_gets_no_data(mock, secret_file, forgery):
    client, connection, _ = mock("--secret-file", secret_file, "put", "key", "private")
    hello = connection.ask(challenge())
    connection.socket.sendall(wire.frame(wire.PROOF, data=FORGERIES[forgery](hello)))
    assert connection.receive() is None
    assert "proof of the secret is wrong" in client.stderr.read()


def test_a_server_proves_itself_only_to_a_client_that_has_passed(serve, secret_file):
    own = b"n" * 32
    with serve(secret_file=secret_file).raw("tcp", greet=False) as link:
        asked = link.ask(wire.hello(challenge=own))
        assert (asked.type, asked.status) == (wire.HELLO, Status.DENIED)
        proof = link.ask(wire.hello(proof=wire.prove(SECRET, "tcp", asked.key), challenge=own))
        assert proof.type == wire.PROOF
        assert proof.data == wire.prove(SECRET, "tcp", own, "rdmakv server")


def test_a_replica_copies_nothing_from_a_primary_that_cannot_prove_the_secret(
    make_cluster, secret_file
):
    cluster = make_cluster(shards=1, replicas=1)
    replica = cluster.replica_group(0)[1]
    replica.stop()
    replica.options["secret_file"] = secret_file
    replica.start()
    wait_until(lambda: "did not prove that it knows the secret" in replica.log, "it says why")


@pytest.mark.rdma
def test_members_prove_the_secret_to_each_other_over_rdma(make_cluster, secret_file, monkeypatch):
    monkeypatch.setenv("RDMAKV_SECRET_FILE", str(secret_file))
    cluster = make_cluster(shards=1, replicas=1, secret_file=secret_file, peer_transport="rdma")
    assert cluster.primary().stat("rdma_queue_pairs") == 1


@pytest.mark.parametrize("guarded", [False, True])
def test_a_client_of_another_version_is_told_which_side_to_upgrade(serve, secret_file, guarded):
    server = serve(secret_file=secret_file if guarded else None)
    first_release = wire.frame(wire.HELLO, data=b"RKV1\1\0\1\0" + bytes(8))
    for hello, side in [(first_release, b"client"), (wire.hello(version=3), b"server")]:
        with server.raw("tcp", greet=False) as link:
            reply = link.ask(hello)
            assert (reply.status, reply.version) == (Status.UNSUPPORTED, wire.VERSION)
            assert reply.data.endswith(b"upgrade the " + side)


@pytest.mark.parametrize(
    ("reply", "side"),
    [
        (wire.frame(wire.GOODBYE, id=0, status=Status.UNSUPPORTED), "server"),
        (challenge(version=0), "server"),
        (wire.frame(wire.HELLO, status=Status.UNSUPPORTED, version=3), "client"),
    ],
    ids=["version 1", "version 1 with a secret", "version 3"],
)
def test_a_server_of_another_version_is_named_with_the_side_to_upgrade(mock, reply, side):
    client, connection, _ = mock("ping")
    connection.socket.sendall(reply)
    assert f"upgrade the {side}" in client.stderr.read()


def test_a_client_at_the_wrong_port_is_told_the_right_one(serve):
    redis, metrics = free_ports(2)
    server = serve(resp_port=redis, metrics_port=metrics, stall_timeout_ms=3_600_000)
    ports = {"native": server.port, "Redis": redis, "metrics": metrics}

    def curl(port):
        with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as link:
            link.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n")
            reply = link.recv(4096).decode()
        assert reply.startswith("HTTP/1.1 400 ")
        return reply

    clients = {
        "native": lambda port: kvctl(f"rkv://127.0.0.1:{port}", "ping").stderr.decode(),
        "Redis": lambda port: run("redis-cli", "-p", port, "ping", check=False).stdout,
        "metrics": curl,
    }
    flags = {"native": "--port", "Redis": "--resp-port", "metrics": "--metrics-port"}
    for wanted, client in clients.items():
        for reached in ports.keys() - {wanted}:
            said = client(ports[reached])
            assert f"kvserver's {reached} port" in said and f"need its {flags[wanted]}" in said


@pytest.mark.parametrize(
    ("reply", "name"),
    [(b"-ERR unknown command\r\n", "the Redis protocol"), (b"HTTP/1.1 400 Bad\r\n\r\n", "HTTP")],
)
def test_another_programs_answer_is_named(mock, reply, name):
    client, connection, _ = mock("ping")
    with contextlib.suppress(ConnectionError):
        connection.socket.sendall(reply)
    assert f"speaks {name};" in client.stderr.read()
