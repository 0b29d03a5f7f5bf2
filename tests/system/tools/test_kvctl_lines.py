"""kvctl reading one command a line."""

from harness import Process, program


def test_each_line_is_answered_at_once_over_one_connection(ctl, cleanup):
    session = Process([program("kvctl"), "-s", ctl.url])
    cleanup.callback(session.close)

    def ask(line):
        session.write_line(line)
        return session.read_line()

    assert ask("put key value") == "ok"
    total = ask("stats connections_total")
    assert session.read_line() == "ok"
    assert ask("get key") == "ok value"
    assert ask("get other") == "miss"
    assert ask("put key new --if-absent") == "unmet"
    assert ask("stats connections_total") == total
    assert session.read_line() == "ok"

    ctl.server.freeze()
    assert ask("get key") == "ok value"
    assert ask("stats --own own_one_sided") == "item own_one_sided 3"
    ctl.server.thaw()
    assert session.finish() == "ok"


def test_what_it_prints_it_reads_back(ctl):
    value = bytes(range(256)) + "é€😀\u202e".encode()
    ctl("put", "first", stdin=value)
    word = ctl(stdin=b"get first\n").removeprefix(b"ok ").rstrip(b"\n")
    assert ctl(stdin=b"put " + word + b" " + word + b"\nget " + word) == b"ok\nok " + word + b"\n"
    ctl(stdin=b"put second " + word)
    assert ctl("get", "second") == value


def test_quoting_and_untidy_input(ctl):
    script = b"\xef\xbb\xbf# note\r\n\r\n  PUT\t'a \\n' \"\"  \r\nput b '--ttl'\r\nput c x\\y\n"
    assert ctl(stdin=script + b"quit\nflush\n") == b"ok\n" * 3
    assert ctl("get", "a \\n") == b""
    assert ctl("get", "b") == b"--ttl"
    assert ctl("get", "c") == b"x\\y"


def test_a_bad_line_gets_one_error_and_the_next_still_runs(ctl):
    bad = [b'put a "open', b'put a "x"y', b'put a "\\x4"', b"put a", b"load", b"dump", b"nonsense"]
    answers = ctl(stdin=b"\n".join([*bad, b"mget a b", b"ping"]), status=2).splitlines()
    assert all(answer.startswith(b'error 4 "') for answer in answers[: len(bad)])
    assert answers[len(bad) :] == [b"item a miss", b"item b miss", b"miss", b"ok pong"]
