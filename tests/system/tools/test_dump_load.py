"""kvctl dump and load."""

import base64
import gzip
import json
import os
import pty
import random
import re
import subprocess

import pytest

from harness import PATIENCE_S, program

GOOD = b'{"key":"a","value":"1"}\n{"key":"b","value":"2"}\n'


def encode(data):
    def text(raw):
        return base64.b64encode(raw).decode()

    lines = (json.dumps({"key_base64": text(k), "value_base64": text(v)}) for k, v in data.items())
    return "\n".join(lines).encode()


def decode(dump):
    def field(record, name):
        if name in record:
            return record[name].encode()
        return base64.b64decode(record[name + "_base64"], validate=True)

    records = [json.loads(line) for line in dump.splitlines()]
    data = {field(record, "key"): field(record, "value") for record in records}
    assert len(data) == len(records)
    return data


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_a_dump_carries_everything_to_another_server(ctl_for, folder, durability):
    data = {b"%d" % i: random.randbytes(i % 50) for i in range(2500)}
    data |= {b"\0\xff": b"", 'é "\\\n'.encode(): "€\t😀".encode(), b"k" * 500: b"\xed\xa0\x80"}
    data |= {b"k" * 501: b"1", b"\xff" * 1024: b"2", b"\1" * 4096: random.randbytes(200_000)}
    data[b"long"] = random.randbytes(5_000_001)
    old, new = ctl_for(durability=durability), ctl_for()
    assert old("load", stdin=encode(data)) == b"loaded %d\n" % len(data)
    old("expire", "7", "2h")

    assert old("dump", folder / "dump") == b"dumped %d\n" % len(data)
    assert decode((folder / "dump").read_bytes()) == data
    new("load", folder / "dump")
    assert decode(new("dump")) == data
    assert 3_600_000 < int(new("ttl", "7")) <= 7_201_000
    assert new("ttl", "8") == b"none\n"
    line = r'{"key":"é \"\\\n","value":"€\t😀","dump_format":2,"dump_keys":1}'
    assert new("dump", "--prefix", "é").decode() == line + "\n"


@pytest.mark.parametrize(
    "text",
    [
        GOOD.replace(b"\n", b"\r\n"),
        GOOD.replace(b"{", b"\xef\xbb\xbf{"),
        b"\n \t\n" + GOOD.replace(b"\n", b" \n\n"),
        GOOD.rstrip(),
        GOOD.replace(b"}", b',"ttl_ms":null,"key_base64":null}'),
        GOOD.replace(b"}", b',"ttl_ms":3600000.0}'),
        GOOD.replace(b'"value":"1"', b'"value_base64":"MQ"'),
        GOOD.replace(b'"value":"1"', rb'"value_base64":"M\r\nQ==\n"'),
        b'{"key":"a","value":"overwritten"}\n' + GOOD,
    ],
)
def test_untidy_files_load_the_same(ctl, text):
    ctl("load", stdin=text)
    assert decode(ctl("dump")) == {b"a": b"1", b"b": b"2"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"key":"c","value":"cut', "cut short"),
        (b'{"key":"c","value":"3"},', "no comma"),
        (b'{"key":"c","value":"\xe9"}', "UTF-8"),
        (b'{"key":"c","key":"d","value":"3"}', "duplicate"),
        (b'[{"key":"c","value":"3"}]', "jq"),
        (b"// a comment", "remove comments"),
        (b'{"key":"c","value":"3",}', "trailing commas"),
        (b'{"key":"c"}', 'no "value"'),
        (b'{"key":"c","value":3}', "must be a string"),
        (b'{"key":"c","value":"3","value_base64":"Mw=="}', "not both"),
        (b'{"key":"c","value_base64":"M"}', "base64"),
        (b'{"key":"c","value_base64":"M!=="}', "base64"),
        (b'{"key":"c","value_base64":"Mw="}', "base64"),
        (b'{"key":"c","value_base64":"M\\u0000w=="}', "base64"),
        ('{"key":"c","value_base64":"MMé"}'.encode(), "base64"),
        (b'{"key":"","value":"3"}', "1 to 4096"),
        (b'{"key":"c","value":"3","ttl":5}', 'unknown field "ttl"'),
        (b'{"key":"c","value":"3","ttl_ms":0}', "ttl_ms"),
        (b'{"key":"c","value":"3","ttl_ms":1.5}', "ttl_ms"),
    ],
)
def test_a_bad_line_is_named_and_loading_can_go_on(ctl, line, message):
    text = GOOD + b"\n" + line + b'\n{"key":"e","value":"5"}\n'
    error = ctl.error("load", stdin=text)
    assert message in error
    assert re.search("line 4: .*Loaded 2 keys.*--from-line 4", error)
    assert decode(ctl("dump")) == {b"a": b"1", b"b": b"2"}
    assert ctl("load", "--from-line", 5, stdin=text) == b"loaded 1\n"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (GOOD.decode().encode("utf-16"), "iconv"),
        (gzip.compress(GOOD, mtime=0), "gzip"),
        (GOOD.replace(b"\n", b"\r"), "bare CR"),
        (json.dumps({"key": "a", "value": "1"}, indent=2).encode(), "jq -c"),
    ],
    ids=["utf-16", "gzip", "cr", "indented"],
)
def test_other_forms_get_their_fix(ctl, text, advice):
    error = ctl.error("load", stdin=text)
    assert advice in error
    assert "Nothing was loaded" in error


def test_a_full_server_stops_the_load_with_a_true_account(ctl_for):
    ctl = ctl_for(memory="4M", when_full="refuse")
    data = {b"%d" % i: b"v" * 2000 for i in range(1, 4000)}
    error = ctl.error("load", stdin=encode(data))
    line, loaded = map(int, re.search(r"line (\d+): .*Loaded (\d+) keys", error).groups())
    held = {int(key) for key in ctl("keys").split()}
    assert len(held) == loaded
    assert held >= set(range(1, line))
    assert line not in held


def test_base64_may_use_the_alphabet_for_urls(ctl):
    ctl("load", stdin=b'{"key_base64":"-_8=","value_base64":"__4"}')
    assert decode(ctl("dump")) == {b"\xfb\xff": b"\xff\xfe"}


def test_if_absent_keeps_what_is_there(ctl):
    ctl("put", "a", "mine")
    assert ctl("load", "--if-absent", stdin=GOOD) == b"loaded 1\nkept 1\n"
    assert ctl("get", "a") == b"mine"


def test_a_failed_dump_keeps_the_old_file(ctl, folder):
    (folder / "out").mkdir()
    old = folder / "out/dump"
    old.write_bytes(GOOD)
    ctl("put", "key", stdin=b"v" * 100_000)
    limited = ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh"]
    command = [*limited, program("kvctl"), "-s", ctl.url, "dump", old]
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE_S, check=False)
    assert done.returncode == 2
    assert b"File too large" in done.stderr
    assert [path.read_bytes() for path in old.parent.iterdir()] == [GOOD]


def test_progress_shows_on_a_terminal_only(ctl):
    ctl("load", stdin=GOOD)
    assert ctl.stderr == ""
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        command = [program("kvctl"), "-s", ctl.url, "load"]
        subprocess.run(command, input=GOOD, stderr=stderr, timeout=PATIENCE_S, check=True)
        os.write(terminal, b"\n")
        assert b"load: 2 keys" in shown.readline()
