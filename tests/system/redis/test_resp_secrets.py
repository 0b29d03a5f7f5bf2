"""AUTH, and the read-only role."""

from talk import Error

from harness import wait_until

WRITES = [
    *(f"{name} k" for name in ("del", "unlink", "incr", "decr", "getdel", "getex", "persist")),
    *(f"{name} k 2" for name in ("set", "setnx", "getset", "mset", "msetnx", "append")),
    *(f"{name} k 2" for name in ("incrby", "decrby", "incrbyfloat", "rename", "renamenx", "copy")),
    *(f"{name} k 2" for name in ("expire", "pexpire", "expireat", "pexpireat")),
    *(f"{name} k 2 2" for name in ("setex", "psetex", "setrange")),
    *("flushdb", "flushall", "client kill id 1"),
]


def test_secrets_admit_writers_and_readers(serve_resp, talk, folder):
    secrets = {"secret_file": "a-secret-for-the-writers", "read_only_secret_file": "r" * 32}
    for name, secret in secrets.items():
        (folder / name).touch(0o600)
        (folder / name).write_text(secret + "\n")
    server = serve_resp(stall_timeout_ms=1000, **{name: folder / name for name in secrets})
    writer, reader = talk(server), talk(server)
    replies = writer.pipeline(
        [
            ("get", "k"),
            ("hello", 3),
            ("auth", "wrong"),
            ("auth", "other", secrets["secret_file"]),
            ("auth", secrets["secret_file"]),
            ("set", "k", bytes(100_000)),
        ]
    )
    assert [reply.text.split()[0] for reply in replies[:4]] == ["NOAUTH"] * 2 + ["WRONGPASS"] * 2
    assert replies[4:] == ["OK", "OK"]

    assert reader("hello", 3, "auth", "default", secrets["read_only_secret_file"])[b"proto"] == 3
    for words in [("set", "k", bytes(70_000)), ("del", "k"), ("getex", "k"), ("flushall",)]:
        assert reader(*words).text.startswith("NOPERM")
    assert reader.transaction(("del", "k")).text.startswith("EXECABORT")
    assert reader("strlen", "k") == 100_000
    assert reader.pipeline([("reset",), ("get", "k")])[1] == Error(
        "NOAUTH Authentication required."
    )

    greedy = talk(server)
    greedy.send(b"*2\r\n$4\r\nauth\r\n$20000\r\n")
    assert b"unauthenticated bulk length" in greedy.rest()
    assert b"did not authenticate in time" in talk(server).rest()
    assert not any(secret in server.log for secret in secrets.values())


def test_a_stranger_that_never_reads_gets_little_memory(serve_resp, talk, folder):
    (folder / "secret").write_text("the-secret-of-this-test")
    server = serve_resp(threads=1, stall_timeout_ms=1000, secret_file=folder / "secret")
    other = talk(server)
    assert other("auth", "the-secret-of-this-test") == "OK"
    assert other("echo", bytes(1 << 20)) == bytes(1 << 20)
    talk(server).send(b"hello\r\n" * 50_000)

    def is_dropped():
        assert int(other.info("mem_clients_normal")) < 512 << 10
        return other.info("stalled_clients") == "1"

    wait_until(is_dropped, "it is dropped")


def test_every_write_is_refused_to_a_reader(serve_resp, talk, folder):
    for name in ("writer", "reader"):
        (folder / name).write_text(f"the-secret-of-a-{name}")
    server = serve_resp(secret_file=folder / "writer", read_only_secret_file=folder / "reader")
    reader = talk(server)
    assert reader("auth", "the-secret-of-a-reader") == "OK"
    replies = reader.pipeline([write.split() for write in WRITES])
    assert [str(reply) for reply in replies if "NOPERM" not in str(reply)] == []
