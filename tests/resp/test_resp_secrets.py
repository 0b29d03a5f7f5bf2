"""AUTH, and the read-only role."""

from talk import Error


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
