"""No word that was meant as an option or a remark becomes a key."""

import os
import subprocess

import pytest

from harness import PATIENCE_S, program

EN_DASH, EM_DASH = "\u2013", "\u2014"
KEYS = ["a", "old", "one"]


@pytest.fixture
def stocked(ctl):
    """Requires that the test changes nothing."""
    ctl("mput", *(word for key in KEYS for word in (key, "v")))
    before = sorted(ctl("dump").splitlines())
    yield ctl
    assert sorted(ctl("dump").splitlines()) == before


MISTAKES = {
    "del a -f": "unknown option -f",
    "del a -help": "unknown option -help",
    "del a -?": "unknown option -?",
    "del a --if-v 1": "unknown option --if-v",
    "del a --hel": "unknown option --hel",
    "del a -t 5s": "-t goes before the command",
    "del a -s db1": "-s goes before the command",
    "del a --timeout=5s": "--timeout goes before the command",
    "mput a 1 -ttl 5s": "unknown option -ttl",
    "mput a 1 --tt 5s": "unknown option --tt",
    "mput a 1 ---ttl 5s": "unknown option ---ttl",
    "put a -n": "unknown option -n",
    "put a 1 --if-absent=no": "takes no value",
    f"mput a 1 {EN_DASH}ttl 5s": "typographic dash",
    f"mput a 1 {EM_DASH}ttl 5s": "typographic dash",
    f"mput a 1 -{EN_DASH}ttl 5s": "unknown option",
    f"del a {EN_DASH} old one": "typographic dash",
    "del a - old one": "remark",
    "del a // old one": "remark",
    "del a #old one": "remark",
    "mput a 1 #old one": "remark",
    "get a --output --with-version": "--output needs its FILE",
    "dump --prefix -h": "--prefix needs its TEXT",
}


def test_on_the_command_line(stocked):
    only_here = {
        "del a # old one": "remark",
        "mput a # old one": "remark",
        "del # old one": "remark",
        "--time 5s del a": "unknown option --time",
        "-timeout 5s del a": "unknown option -timeout",
        f"{EN_DASH}e del a": "typographic dash",
    }
    for line, cause in (MISTAKES | only_here).items():
        assert cause in stocked.error(*line.split()), line


def test_in_line_mode(stocked):
    only_here = {
        "del a; del old": "remark",
        "del a > old": "remark",
        "del #old one": "remark",
        "del a\rget old": "CR",
        "# note\rdel a": "CR",
        "del a # note\rdel old": "CR",
        "del a \u00a0# old one": "no-break space",
        "del \u201cthe old one\u201d": "curly quote",
        'keys --prefix="a"': "whole word",
        '{"key":"a","value":"1"}': "kvctl load",
    }
    mistakes = MISTAKES | only_here
    answers = stocked(stdin="\n".join(mistakes).encode(), status=2).decode().splitlines()
    for (line, cause), answer in zip(mistakes.items(), answers, strict=True):
        assert answer.startswith("error 4 ") and cause in answer, line


def test_asking_for_help_runs_nothing(stocked):
    for words in (["del", "a", "-h"], ["put", "a", "-h"], ["dump", "-h"], ["flush", "-h"]):
        assert stocked(*words).startswith(f"Usage: kvctl {words[0]} ".encode())
    assert stocked(stdin=b"del a -h\n") == b"ok\n"
    assert stocked.stderr.startswith("Usage: kvctl del ")


def test_a_comment_may_end_a_line(ctl):
    script = b"mput a 1 old 2 one 3 # it's --new\ndel a # old one\nput color #fff\t#\n"
    ctl(stdin=script)
    assert sorted(ctl("keys").split()) == [b"color", b"old", b"one"]
    assert ctl("get", "color") == b"#fff"


def test_such_words_are_data_when_marked_and_are_printed_so(ctl):
    odd = ["-h", "--ttl", "--", "-", "#", "#tag", "//", "a;", f"{EN_DASH}x", "\u201cq", "a\u00a0b"]
    ctl("mput", "--", *(word for key in odd for word in (key, key)))
    assert [ctl("get", "--", key).decode() for key in odd] == odd
    printed = ctl("keys").split()
    assert len(printed) == len(odd)
    assert ctl(stdin=b"del " + b" ".join(printed)) == b"ok\n"
    assert ctl(stdin=b"put -- -h #x\nget '-h'\ndel -- -h\nkeys") == b'ok\nok "#x"\nok\nok\n'


def test_what_can_only_be_data_needs_no_mark(ctl):
    ctl("mput", -5, -1.5, "a-b", "- item", "c#", "#fff", "-_x", "-")
    assert ctl("mget", -5, "c#") == b'-5 ok -1.5\nc# ok "#fff"\n'
    ctl("mput", "#one", 1, "#two", 2)
    assert ctl("get", "#two") == b"2"
    assert ctl("keys", "--prefix", "-_") == b"-_x\n"
    assert ctl("keys", "--prefix", "-none") == b""
    assert ctl(stdin=b"incr -5x -2\nput k -7\n") == b"ok -2\nok\n"


@pytest.mark.parametrize("tool", [["kvctl", "ping"], ["kvbench", "--keys=1", "--ops=0"]])
def test_a_misspelled_variable_is_refused(ctl, tool):
    def run(**variables):
        command, env = [program(tool[0]), *tool[1:]], os.environ | {"RDMAKV_URL": ctl.url}
        return subprocess.run(
            command, env=env | variables, capture_output=True, timeout=PATIENCE_S, check=False
        )

    for name in ("RDMAKV_SECRETFILE", "RDMAKV_SECRET", "rdmakv_secret_file"):
        done = run(**{name: "x"})
        assert done.returncode == 2
        assert f"{name} would be ignored; did you mean RDMAKV_SECRET_FILE?".encode() in done.stderr
    assert run(RDMAKV_URI="unused", RDMAKV_MEMORY="1G", RDMAKV_SERVICE_HOST="x").returncode == 0
