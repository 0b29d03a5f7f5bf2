"""The tools' standard streams: closed, full, broken, or a terminal."""

import json
import os
import pty
import subprocess
import tty

import pytest

from harness import PATIENCE_S, program

# CSI as one character, a right-to-left override, and an invisible tag.
HOSTILE = "a\x9b2J\u202e\U000e0041"
BENCH = ["kvbench", "--keys=1", "--ops=1"]


def in_shell(url, words, redirection):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", program(words[0]), "-s", url]
    return subprocess.run(
        command + words[1:], input=b"ping\n", capture_output=True, timeout=PATIENCE_S, check=False
    )


@pytest.mark.parametrize(
    ("redirection", "cause"), [(">&-", b"Bad file descriptor"), (">/dev/full", b"No space left")]
)
def test_lost_output_is_an_error_with_its_cause(ctl, redirection, cause):
    ctl("put", "short", "value")
    ctl("put", "long", stdin=b"v" * 65536)
    commands = [["get", "short"], ["get", "long"], ["mget", "long"], ["dump"], ["--help"], []]
    for words in [*(["kvctl", *words] for words in commands), BENCH, ["kvbench", "--version"]]:
        for transport in ("local", "tcp"):
            done = in_shell(ctl.server.url(transport), words, redirection)
            assert done.returncode == 2, words
            assert done.stderr.count(cause) == 1, (words, done.stderr)


def test_closed_input_is_not_an_empty_value(ctl):
    ctl("put", "key", "old")
    for words in (["put", "key"], ["put", "key", "--file", "/dev/stdin"], ["load"], []):
        done = in_shell(ctl.server.url("tcp"), ["kvctl", *words], "<&-")
        assert done.returncode == 2
        assert b"read " in done.stderr + done.stdout
    assert ctl("get", "key") == b"old"


def test_a_command_that_prints_nothing_needs_no_streams(ctl):
    assert in_shell(ctl.url, ["kvctl", "put", "key", "value"], "<&- >&- 2>&-").returncode == 0
    assert ctl("get", "key") == b"value"


def test_help_for_a_closed_standard_error_stays_out_of_the_connection(ctl):
    command = ["sh", "-c", 'exec "$@" 2>&-', "sh", program("kvctl"), "-s", ctl.server.url("tcp")]
    script = b"help\nping\nstats own_reconnects\n"
    done = subprocess.run(
        command, input=script, capture_output=True, timeout=PATIENCE_S, check=True
    )
    assert done.stdout == b"ok\nok pong\nitem own_reconnects 0\nok\n"


def test_a_broken_pipe_is_no_success(ctl):
    ctl("put", "key", "value")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as broken:
        for tool, *words in (["kvctl", "dump"], ["kvbench", "--help"]):
            done = subprocess.run(
                [program(tool), "-s", ctl.url, *words],
                stdout=broken,
                stderr=subprocess.PIPE,
                restore_signals=False,  # Python ignores SIGPIPE
                timeout=PATIENCE_S,
                check=False,
            )
            assert done.returncode == 2
            assert b"Broken pipe" in done.stderr


def test_no_key_or_value_is_printed_with_its_controls(ctl_for):
    ctl = ctl_for(durability="sync")
    ctl("put", HOSTILE, HOSTILE)
    for words in (["keys"], ["scan"], ["mget", HOSTILE], ["dump"]):
        assert ctl(*words).isascii(), words
    assert ctl(stdin=f"get '{HOSTILE}'".encode()).isascii()
    record = json.loads(ctl("dump"))
    assert record["key"] == record["value"] == HOSTILE
    for words in ([HOSTILE], ["load", HOSTILE], ["get", "k", "--" + HOSTILE]):
        assert ctl.error(*words).isascii()
    assert ctl.error("load", stdin=json.dumps({HOSTILE: 1}).encode()).isascii()


def test_a_terminal_gets_text_as_it_is_and_other_values_as_words(ctl):
    def shown(value):
        ctl("put", "key", stdin=value)
        assert ctl("get", "key") == value
        screen, terminal = pty.openpty()
        with open(screen, "rb") as seen, open(terminal, "wb") as stdout:
            tty.setraw(terminal)
            command = [program("kvctl"), "-s", ctl.url, "get", "key"]
            subprocess.run(command, stdout=stdout, timeout=PATIENCE_S, check=True)
            os.write(terminal, b"<end>\n")
            output = b""
            while not output.endswith(b"<end>\n"):
                output += seen.readline()
        return output.removesuffix(b"<end>\n")

    text = 'é "text"\r\n\tmore\n'.encode()
    assert shown(text) == text
    assert shown(b"\x1b]0;title\a") == rb'"\x1b]0;title\x07"' + b"\n"
    assert shown("\x9b2J".encode()) == rb'"\xc2\x9b2J"' + b"\n"
    assert shown(b"shown\rhidden") == rb'"shown\rhidden"' + b"\n"
