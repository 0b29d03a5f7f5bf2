"""The WATCH frame on a bare socket, and `kvctl watch`."""

import socket

from harness import Process, Status, free_port, kvctl, program, wait_until, wire


def watch(page=0, prefix=b"", id=1):
    return wire.frame(wire.WATCH, data=prefix, version=page, id=id)


def test_pages_are_numbered_and_any_gap_begins_the_stream_anew(serve, connect):
    server = serve()
    client = connect(server.url("tcp"))
    with server.raw() as raw:
        assert raw.ask(watch()).version == 1
        client.put("key", "value")
        page = raw.ask(watch(1))
        assert page.version == 2 and page.data[24:] == b"key"
        assert raw.ask(watch(1)).version == 1, "a lost page"
        assert raw.ask(watch(1, b"other")).version == 1, "another prefix"
        assert raw.ask(watch(1, bytes(4097))).status == Status.INVALID
        raw.socket.sendall(watch(1, b"other", id=2) + watch(1, b"other", id=3))
        first, second = raw.receive(), raw.receive()
        assert (first.id, first.status) == (2, Status.CANCELLED)
        assert (second.id, second.version) == (3, 1)


def test_watchers_have_a_limit_and_one_that_leaves_frees_its_place(serve, cleanup):
    server = serve()
    watchers = [cleanup.enter_context(server.raw()) for _ in range(33)]
    replies = [raw.ask(watch()) for raw in watchers]
    assert [reply.status for reply in replies] == [0] * 32 + [Status.BUSY]
    assert b"32 watchers" in replies[-1].data
    for raw in watchers[:2]:
        raw.socket.sendall(watch(1))
    watchers[0].socket.close()
    wait_until(lambda: server.stat("watchers") == 31, "its place is free")
    assert watchers[-1].ask(watch()).status == 0
    server.stop()  # A WATCH that waits does not hold this up.
    assert [reply.type for reply in iter(watchers[1].receive, None)][-1] == wire.GOODBYE


def test_kvctl_prints_each_event_as_a_line_of_safe_text(serve, cleanup, folder):
    for name in ("secret", "reader"):
        (folder / name).write_text(name * 8)
        (folder / name).chmod(0o600)
    server = serve(secret_file=folder / "secret", read_only_secret_file=folder / "reader")
    url = server.url("tcp")

    def change(*words):
        done = kvctl(url, "--secret-file", folder / "secret", "-e", *words)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode().strip()

    reader = [program("kvctl"), "-s", url, "--secret-file", folder / "reader"]
    watcher = Process([*reader, "watch", "--prefix", "a", "--limit", 4])
    cleanup.callback(watcher.close)
    assert watcher.read_line() == "kvctl: watching"
    change("put", "b", "value")
    version = change("put", "a\\x1b[2J\\n", "value", "--with-version")
    line = watcher.read_line()
    assert line.startswith('stored "a\\x1b[2J\\') and line.endswith(f'" 5 {version} none')
    change("del", "a\\x1b[2J\\n")
    assert watcher.read_line() == "deleted " + line.split()[1]
    change("flush")
    assert watcher.read_line() == "flushed"
    server.stop()
    server.start()
    assert watcher.finish() == "missed"


def test_kvctl_takes_no_endless_watch_among_other_commands(serve):
    done = kvctl(serve().url("local"), stdin=b"watch\nping\n")
    refusal, pong = done.stdout.splitlines()
    assert b"needs a --limit" in refusal and pong == b"ok pong"


def test_a_transaction_on_the_redis_port_is_told_whole(serve, cleanup):
    port = free_port()
    server = serve(resp_port=port, durability="async")
    watcher = Process([program("kvctl"), "-s", server.url("local"), "watch", "--limit", 3])
    cleanup.callback(watcher.close)
    assert watcher.read_line() == "kvctl: watching"
    with socket.create_connection((server.host, port)) as redis:
        redis.sendall(b"MULTI\r\nFLUSHALL\r\nSET a 1\r\nAPPEND b 22\r\nEXEC\r\n")
        first, *rest = (line.split()[:3] for line in watcher.finish().splitlines())
    assert first == ["flushed"] and sorted(rest) == [["stored", "a", "1"], ["stored", "b", "2"]]
