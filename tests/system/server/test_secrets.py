"""Secrets: who gets in, what they may do, and rotation."""

import contextlib
import os
import signal
import socket
from pathlib import Path

import pytest

from harness import (
    PATIENCE_S,
    Kind,
    RkvError,
    Status,
    free_port,
    kvctl,
    program,
    run,
    wait_until,
    wire,
)
from harness.client import LAZY_CONNECT

SECRET = b"correct-horse-battery-staple"
READER = b"look-but-do-not-touch-it"
NEWER = b"the-next-secret-in-its-turn"


@pytest.fixture
def file(folder):
    def file(name, contents):
        path = folder / name
        path.write_bytes(contents)
        path.chmod(0o600)
        return path

    return file


@pytest.fixture
def guarded(serve, file):
    def guarded(**options):
        return serve(
            secret_file=file("secret", SECRET + b"\n"),
            read_only_secret_file=file("reader", READER + b"\n"),
            insecure=None,
            **options,
        )

    return guarded


@pytest.fixture
def join(connect):
    return lambda url, path, **options: connect(
        url, prefix=["env", f"RDMAKV_SECRET_FILE={path}"], **options
    )


def denial(call, *arguments, **options):
    with pytest.raises(RkvError) as caught:
        call(*arguments, **options)
    assert caught.value.status == Status.DENIED, caught.value
    return caught.value.message


def ask_redis(server, *commands):
    """The first line of each reply."""
    with socket.create_connection((server.host, server.options["resp_port"]), PATIENCE_S) as link:
        link.sendall(b"".join(command + b"\r\n" for command in commands))
        with link.makefile("rb") as replies:
            return [replies.readline().split()[0] for _ in commands]


def test_each_secret_gives_its_own_rights_and_no_other_gives_any(
    guarded, join, file, folder, transport
):
    server = guarded(durability="async", log_size="1M")
    url = server.url(transport)
    writer = join(url, file("crlf", SECRET + b"\r\n"))
    writer.put("key", "value")
    writer.fill("long", 1, 200_000)

    reader = join(url, file("bare", READER))
    for kind in (Kind.PUT, Kind.DELETE, Kind.INCREMENT, Kind.EXPIRE):
        assert "read-only" in denial(reader.op, kind, "key")
    denial(reader.fill, "long", 1, 200_000, seed=1)
    denial(reader.flush)
    backup = kvctl(url, "-t", "60s", "--secret-file", folder / "reader", "backup")
    assert backup.returncode == 2 and b"read-only" in backup.stderr
    assert reader.get("key") == b"value" and reader.hits("long", 1, 200_000) == 1
    counts = reader.stats()
    assert (counts.reconnects, counts.one_sided > 0) == (0, transport != "tcp")

    assert "RDMAKV_SECRET_FILE" in denial(join, url, "")
    assert "secret is wrong" in denial(join, url, file("wrong", SECRET + b"x"))
    assert "absent" in denial(join, url, folder / "absent")
    assert server.stat("auth_failures") == 1
    assert server.stat("rdma_queue_pairs") <= 3


def test_the_best_transport_is_chosen_with_a_secret_and_none_without(guarded, join, file, folder):
    server = guarded()
    assert join(server.url("rkv"), folder / "secret").stats().transport == "local"
    denial(join, server.url("rkv"), file("wrong", b"wrong"))
    assert server.stat("auth_failures") == 1, "it went on to another transport"


@pytest.mark.parametrize("kind", ["local", "tcp"])
def test_a_stranger_gets_a_challenge_and_nothing_else(guarded, kind):
    server = guarded()
    with server.raw(kind, greet=False) as stranger:
        stranger.socket.sendall(wire.hello() + wire.frame(wire.PUT, b"key", b"value", size=5))
        received = b""
        while (part := socket.recv_fds(stranger.socket, 4096, 8))[0]:
            assert not part[1], "a descriptor came"
            received += part[0]
    assert b"needs a secret" in received and os.fsencode(server.socket_path) not in received
    for request in (wire.frame(wire.STATS), wire.hello(proof=wire.prove(SECRET, kind, bytes(32)))):
        with server.raw(kind, greet=False) as stranger:
            assert stranger.ask(request).status == Status.DENIED
    assert server.stat("keys") == 0


@pytest.mark.parametrize(("kind", "other"), [("local", "tcp"), ("tcp", "local")])
def test_a_proof_fails_when_replayed_or_made_for_another_transport(guarded, kind, other):
    server = guarded()
    with server.raw(kind, greet=False) as first:
        proof = wire.prove(SECRET, kind, first.ask(wire.hello()).key)
        assert first.ask(wire.hello(proof=proof)).status == Status.OK
    for answer in (lambda _: proof, lambda challenge: wire.prove(SECRET, other, challenge)):
        with server.raw(kind, greet=False) as second:
            reply = second.ask(wire.hello(proof=answer(second.ask(wire.hello()).key)))
            assert (reply.type, reply.status) == (wire.GOODBYE, Status.DENIED)
            assert second.receive() is None


def test_strangers_cost_little_memory(guarded):
    server = guarded(stall_timeout_ms=3_600_000)
    with server.raw("tcp", greet=False) as greedy:
        assert b"4096" in greedy.ask(wire.frame(wire.HELLO, claimed_bytes=4097)).data
    before_kib, count = server.memory_kib("RssAnon"), 300
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stranger = stack.enter_context(server.raw("tcp", greet=False))
            assert stranger.ask(wire.hello() + wire.frame(wire.HELLO, data=bytes(4048))[:-1]).key
        if not server.is_sanitized():
            assert server.memory_kib("RssAnon") - before_kib < 16 * count


def test_a_challenge_that_is_not_answered_ends_its_connection(guarded):
    with guarded(stall_timeout_ms=1000).raw("tcp", greet=False) as stranger:
        stranger.socket.sendall(wire.hello())
        assert list(iter(stranger.receive, None))[-1].status == Status.TIMEOUT


def test_rotation_needs_no_restart_and_survives_a_bad_file(guarded, join, file, folder):
    server = guarded(resp_port=free_port())
    url, old, new = server.url("tcp"), file("old", SECRET), file("new", NEWER)
    early = join(url, old)
    denial(join, url, new)

    def reload(contents, outcome):
        before = server.log.count(outcome)
        file("secret", contents)
        os.kill(server.pid, signal.SIGHUP)
        wait_until(lambda: server.log.count(outcome) > before, f"it says: {outcome}")

    reload(SECRET + b"\r\n\r\n" + NEWER + b"\r\n", "clients need a secret: 2")
    for bad in (b"\n", READER):
        reload(bad, "keeping the old secrets")
    join(url, old).ping()
    join(url, new).ping()
    reload(NEWER, "clients need a secret: 1")
    denial(join, url, old)
    assert ask_redis(server, b"AUTH " + SECRET, b"AUTH " + NEWER) == [b"-WRONGPASS", b"+OK"]
    early.put("still", "connected")
    assert early.stats().reconnects == 0
    wait_until(lambda: server.stat("auth_reloads") == 2, "the reloads are counted")
    assert server.stat("auth_failed_reloads") == 2


def test_a_denied_reconnect_fails_at_once_and_the_next_reads_the_file_again(
    guarded, join, file, transport
):
    server = guarded()
    client = join(server.url(transport), file("own", SECRET))
    server.stop()
    file("secret", NEWER)
    server.start()
    denial(client.ping)
    assert server.stat("auth_failures") == 1, "it tried more than once"
    file("own", NEWER)
    client.put("key", "value")


def test_a_lazy_client_is_denied_by_its_first_call(guarded, join, file):
    client = join(guarded().url("tcp"), file("own", b"wrong"), flags=LAZY_CONNECT)
    denial(client.get, "key")
    denial(client.ping)
    file("own", SECRET)
    assert client.get("key") is None


def test_shards_that_a_client_discovers_get_its_secret_too(guarded, join, folder):
    ports = [free_port(), free_port()]
    shards = ",".join(f"127.0.0.1:{port}" for port in ports)
    servers = [guarded(port=port, shards=shards) for port in ports]
    join(servers[0].url("tcp"), folder / "secret").fill("key", 50, 10)
    assert all(server.stat("keys") for server in servers)


def test_redis_clients_use_auth_and_no_secret_is_ever_shown(guarded):
    server = guarded(resp_port=free_port(), log_level="debug")
    assert ask_redis(server, b"GET k", b"AUTH " + NEWER, b"SET k 1") == [
        b"-NOAUTH",
        b"-WRONGPASS",
        b"-NOAUTH",
    ]
    assert ask_redis(server, b"AUTH default " + SECRET, b"SET k 1", b"RESET", b"GET k") == [
        b"+OK",
        b"+OK",
        b"+RESET",
        b"-NOAUTH",
    ]
    writes = [b"SET k 2", b"DEL k", b"INCR k", b"GETDEL k", b"EXPIRE k 1", b"FLUSHALL"]
    assert ask_redis(server, b"AUTH " + READER, *writes, b"EXISTS k") == [
        b"+OK",
        *[b"-NOPERM"] * len(writes),
        b":1",
    ]
    shown = server.log + str(server.stats()) + Path(f"/proc/{server.pid}/cmdline").read_text()
    assert not any(secret.decode() in shown for secret in (SECRET, READER, NEWER))


def test_kvbench_and_the_doctor_take_a_secret_file(guarded, folder):
    url = guarded().url("local")
    assert b"needs a secret" in kvctl(url, "doctor").stdout
    assert b"answers over" in kvctl(url, "--secret-file", folder / "secret", "doctor").stdout
    words = [program("kvbench"), "-s", url, "--keys", 10, "--ops", 10]
    assert "needs a secret" in run(*words, check=False).stderr
    run(*words, "--secret-file", folder / "secret")


def test_random_bytes_are_one_secret_whatever_newlines_they_hold(serve, join, file):
    binary = b"\x01a\n" + bytes(range(100, 130))
    server = serve(secret_file=file("secret", binary))
    join(server.url("tcp"), file("whole", binary)).ping()
    denial(join, server.url("tcp"), file("part", b"\x01a"))


def test_a_comment_is_no_password(serve, file):
    comments = [b"# production", b"#" + NEWER, b"; staging", b"// test"]
    base64 = b"//" + READER
    path = file("secret", b"\n".join([*comments, SECRET, base64]))
    server = serve(secret_file=path, resp_port=free_port())
    attempts = [b'AUTH "%s"' % line for line in [*comments, SECRET, base64]]
    assert ask_redis(server, *attempts) == [b"-WRONGPASS"] * len(comments) + [b"+OK"] * 2


def test_a_secret_is_the_same_however_an_editor_saved_it(serve, file):
    text = "sécurité-correct-horse"
    url = serve(secret_file=file("secret", text.encode())).url("tcp")
    for contents in [
        f"{text}\r\n".encode("utf-8-sig"),
        f"\ufeff{text}\r\n".encode("utf-16-le"),
        f"\ufeff# production\r\n{text}".encode("utf-16-be"),
        f"\t {text} \t\r\n".encode(),
        f"{text}\u00a0\u200b\n".encode(),
        f"# production\r{text}\r".encode(),
        "# clé\r\n".encode("cp1252") + text.encode(),
    ]:
        ping = kvctl(url, "--secret-file", file("saved", contents), "ping")
        assert ping.returncode == 0, (contents, ping.stderr)


def test_a_secret_file_that_will_not_do_stops_the_start(serve, file, folder):
    os.mkfifo(folder / "pipe")
    for options, complaint in [
        ({"secret_file": folder / "absent"}, "No such file"),
        ({"secret_file": folder / "pipe"}, "not a regular file"),
        ({"secret_file": file("blank", b" \r\n\n")}, "is empty"),
        ({"secret_file": file("remarks", b"# production\n")}, "has only comments"),
        ({"secret_file": file("remark", b"\r\n" + SECRET + b" # old")}, "line 2 of"),
        ({"secret_file": file("pem", b"-----BEGIN PRIVATE KEY-----\nMC4C\n")}, "is a PEM file"),
        ({"secret_file": file("huge", b"x" * 9000)}, "over 8192 bytes"),
        ({"secret_file": file("many", b"x\n" * 9)}, "over 8 lines"),
        ({"read_only_secret_file": file("reader", READER)}, "needs a --secret-file"),
    ]:
        assert complaint in serve(start=False, **options).fail_to_start(status=2)


def test_beyond_loopback_the_error_names_both_ways_out(serve):
    # No machine has this address, so even a server that let it pass could not listen there.
    log = serve(start=False, bind="192.0.2.1").fail_to_start(status=2)
    assert "--secret-file" in log and "--insecure" in log


def test_a_weak_or_exposed_secret_earns_a_warning(serve, file):
    path = file("secret", b"hunter2")
    path.chmod(0o644)
    log = serve(secret_file=path).log
    assert "open to all users" in log and "could be guessed" in log
