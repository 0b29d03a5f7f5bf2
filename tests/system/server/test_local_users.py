"""With no secret, who gets in from this machine, and whose server a client trusts."""

import contextlib
import os
import shutil
import socket
import struct
import sys

import pytest

from harness import PATIENCE_S, Process, Status, program, run, wait_until, wire
from harness.ports import free_ports
from harness.takeover import FAILURE, MockSuccessor, successor_of, take_over

# Acting as another user takes root, which anyone is in the lab.
pytestmark = [pytest.mark.lab] if os.geteuid() != 0 or "RKV_LAB" in os.environ else []

GUEST, HOST, TEAM = 61001, 61002, 61003


@pytest.fixture
def become(folder):
    """become(GUEST) is the prefix that runs a command as that user, among made-up accounts."""
    folder.chmod(0o755)
    (folder / "passwd").write_text(f"guest:x:{GUEST}:{GUEST}::/:\nhost:x:{HOST}:{HOST}::/:\n")
    (folder / "group").write_text(f"guest:x:{GUEST}:\nhost:x:{HOST}:\nteam:x:{TEAM}:guest\n")
    shutil.copy(program("kvctl"), folder)
    mounts = "".join(f"mount --bind {folder}/{name} /etc/{name}; " for name in ("passwd", "group"))

    def become(user, *groups):
        listed = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
        in_namespace = ["unshare", "--mount", "sh", "-ec", mounts + 'exec "$@"', "-"]
        return [*in_namespace, "setpriv", f"--reuid={user}", f"--regid={user}", listed]

    return become


@pytest.fixture
def kvctl_as(become, folder):
    return lambda user, url, *words, groups=(): run(
        *become(user, *groups), folder / "kvctl", "-s", url, *words, check=False
    )


@pytest.fixture
def host_serves(serve, become):
    """A server of the user HOST, who may read the build wherever that is."""

    def host_serves(**options):
        reads = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        options = {"bind": "127.0.0.1", "insecure": None, **options}
        server = serve(start=False, prefix=[*become(HOST), *reads], **options)
        os.chown(server.socket_path.parent, HOST, HOST)
        return server.start()

    return host_serves


@contextlib.contextmanager
def acting_as(user):
    """A socket belongs to whoever made it."""
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def dial(user, host, port):
    with acting_as(user):
        link = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    link.settimeout(PATIENCE_S)
    link.connect((host, port))
    return link


def ask(user, host, port, request):
    with dial(user, host, port) as link:
        link.sendall(request)
        return link.recv(4096)


def test_no_port_lets_in_a_user_who_cannot_open_the_socket(host_serves, kvctl_as):
    redis, metrics = free_ports(2)
    server = host_serves(bind="127.0.0.1,::1", resp_port=redis, metrics_port=metrics)
    assert kvctl_as(HOST, server.url("tcp"), "put", "key", "value").returncode == 0
    refused = kvctl_as(GUEST, server.url("rkv"), "get", "key")
    assert not refused.stdout and "who can open its Unix socket" in refused.stderr

    scrape = b"GET /healthz HTTP/1.0\r\n\r\n"
    for host in ("127.0.0.1", "::1", "::ffff:127.0.0.1"):
        for port, request, refusal, answer in [
            (server.port, wire.hello(), bytes([wire.GOODBYE, Status.DENIED]), b"RKV1"),
            (redis, b"GET key\r\n", b"-ERR", b"value"),
            (metrics, scrape, b" 403 ", b" 200 "),
        ]:
            reply = ask(GUEST, host, port, request)
            assert refusal in reply[:16] and f"user with id {GUEST} cannot".encode() in reply
            assert answer in ask(HOST, host, port, request)
            assert answer in ask(0, host, port, request)


def test_a_user_who_hangs_up_first_does_not_pass_for_root(host_serves):
    server = host_serves(resp_port=free_ports(1)[0])
    port = server.options["resp_port"]
    server.freeze()
    with dial(GUEST, "127.0.0.1", port) as link:
        link.sendall(b"SET planted 1\r\n")
    with dial(HOST, "127.0.0.1", port) as half_closed:
        half_closed.sendall(b"SET own 1\r\n")
        half_closed.shutdown(socket.SHUT_WR)
        server.thaw()
        assert half_closed.recv(100) == b"+OK\r\n"
    wait_until(lambda: "before its user could be checked" in server.log, "it is refused")
    assert server.stat("keys") == 1


def acl(user=None, group=0, named_group=None, mask=7):
    entries = [(1, 7, 0), (2, user, GUEST), (4, group, 0), (8, named_group, TEAM), (16, mask, 0)]
    listed = [entry for entry in [*entries, (32, 0, 0)] if entry[1] is not None]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in listed)


def test_tcp_follows_the_permissions_of_the_socket_and_its_folder(host_serves, kvctl_as):
    server = host_serves(resp_port=free_ports(1)[0])
    path = server.socket_path
    for folder_mode, group, rights, admitted in [
        (0o755, HOST, 0o777, True),
        (0o700, HOST, 0o777, False),
        (0o750, TEAM, 0o770, True),
        (0o750, HOST, 0o770, False),
        (0o755, TEAM, 0o750, False),
        (0o755, TEAM, 0o707, False),
        (0o755, HOST, acl(user=6), True),
        (0o755, HOST, acl(user=6, mask=4), False),
        (0o755, HOST, acl(named_group=6), True),
        (0o755, TEAM, acl(user=4, group=7), False),
    ]:
        for each in (path, path.parent):
            os.chown(each, HOST, group)
        path.parent.chmod(folder_mode)
        if isinstance(rights, bytes):
            os.setxattr(path, "system.posix_acl_access", rights)
        else:
            path.chmod(rights)
        local = kvctl_as(GUEST, server.url("local"), "ping", groups=[TEAM])
        reply = ask(GUEST, "127.0.0.1", server.options["resp_port"], b"PING\r\n")
        assert (local.returncode == 0, reply == b"+PONG\r\n") == (admitted, admitted), rights


def test_a_secret_lets_another_user_in(host_serves, kvctl_as, folder):
    (folder / "secret").write_text("correct-horse-battery-staple\n")
    server = host_serves(secret_file=folder / "secret")
    put = kvctl_as(GUEST, server.url("rkv"), "--secret-file", folder / "secret", "put", "k", "v")
    assert put.returncode == 0, put.stderr


def test_a_client_gives_nothing_to_another_users_server_unless_told_to(host_serves, kvctl_as):
    server = host_serves(insecure=True)
    refused = kvctl_as(GUEST, server.url("rkv"), "put", "key", "private")
    assert f"belongs to another user, with id {HOST}" in refused.stderr
    assert server.stat("keys") == 0
    assert kvctl_as(GUEST, server.url("tcp"), "ping").returncode == 0
    assert kvctl_as(GUEST, server.url("rkv"), "ping", groups=[HOST]).returncode == 0


def test_a_client_gives_nothing_to_a_server_in_anothers_default_folder(
    host_serves, kvctl_as, cleanup
):
    folder = f"/tmp/rdmakv-{1_000_000 + os.getpid()}"
    os.mkdir(folder)
    cleanup.callback(shutil.rmtree, folder)
    os.chown(folder, HOST, HOST)
    server = host_serves(socket=f"{folder}/sock")
    os.chmod(f"{folder}/sock", 0o777)
    refused = kvctl_as(GUEST, f"local://{folder}/sock", "put", "key", "private")
    assert f"belongs to the one with id {HOST}" in refused.stderr
    assert kvctl_as(HOST, server.url("tcp"), "get", "key").returncode == 1


# Listens at the path that a server has named, and passes on that server's own greeting.
RELAY = """
import os, socket, sys
real = socket.socket(socket.AF_UNIX)
real.connect(sys.argv[1])
os.unlink(sys.argv[1])
listener = socket.socket(socket.AF_UNIX)
listener.bind(sys.argv[1])
os.seteuid(int(sys.argv[2]))
listener.listen()
os.seteuid(0)
print("ready", flush=True)
client = listener.accept()[0]
real.sendall(client.recv(4096))
while (part := socket.recv_fds(real, 4096, 8))[0]:
    socket.send_fds(client, [part[0]], part[1])
"""


def test_the_best_transport_is_not_another_users_socket_at_the_servers_path(
    serve, connect, cleanup
):
    server = serve(bind="127.0.0.1", insecure=None)
    relay = Process([sys.executable, "-c", RELAY, server.socket_path, GUEST])
    cleanup.callback(relay.close)
    assert relay.read_line() == "ready"
    client = connect(server.url("rkv"))
    assert client.stats().transport == "tcp"
    assert f"another user, with id {GUEST}, has that socket" in "".join(client.output)


def test_only_its_own_user_takes_a_server_over(host_serves, become):
    server = host_serves()
    reads = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    for prefix in ([], [*become(GUEST), *reads]):
        successor = successor_of(server)
        successor.prefix = prefix
        assert "as the server's own user" in successor.fail_to_start()
    with MockSuccessor(server.socket_path) as heedless:
        kind, _, why = heedless.receive()
    assert kind == FAILURE and b"runs as user 0" in why
    take_over(server)


def test_a_client_cannot_open_the_arena_again_to_write(host_serves):
    with host_serves().raw(greet=False) as connection:
        connection.socket.sendall(wire.hello())
        fds = socket.recv_fds(connection.socket, 1 << 16, 10)[1]
    try:
        for user in (GUEST, HOST):
            with acting_as(user), pytest.raises(PermissionError):
                os.open(f"/proc/self/fd/{fds[1]}", os.O_RDWR)
    finally:
        for fd in fds:
            os.close(fd)
