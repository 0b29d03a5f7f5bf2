"""kvctl's deletion by prefix, TTLs of a batch, and renewal."""

from harness import wait_until


def hours(ctl, *keys):
    left = [ctl("ttl", key).strip() for key in keys]
    return [None if ms == b"none" else round(int(ms) / 3_600_000) for ms in left]


def test_del_prefix_prints_how_many_keys_went(ctl):
    ctl("mput", "a/1", "", "a/2", "", "b/1", "", "c", "")
    assert ctl("del-prefix", "a/") == b"2\n"
    assert ctl(stdin=b"del-prefix a/\n") == b"ok 0\n"
    assert "empty" in ctl.error("del-prefix", "")
    assert "too many" in ctl.error("del-prefix", "b/", "c")
    assert ctl("del-prefix", "b/", "--no-wait") == b""
    wait_until(lambda: ctl("keys") == b"c\n", "the keys have gone")


def test_mexpire_takes_one_ttl_or_one_for_each_key(ctl):
    ctl("mput", "a", "", "b", "")
    assert ctl("mexpire", "--ttl", "2h", "a", "b", "c", status=1) == b"a ok\nb ok\nc miss\n"
    assert hours(ctl, "a", "b") == [2, 2]
    ctl("mexpire", "a", "5h", "b", "none")
    assert "pairs" in ctl.error("mexpire", "a", "1h", "b")
    assert "ambiguous" in ctl.error("mexpire", "a", "1h", "b", "0")
    assert hours(ctl, "a", "b") == [5, None]


def test_mget_and_leading_renew(ctl):
    ctl("mput", "a", "1", "b", "2", "d", "4", "--ttl", "1h")
    assert ctl("leading", "a", "b", "c", "d", "--renew", "10h") == b"2\n"
    assert hours(ctl, "a", "b", "d") == [10, 10, 1]
    assert ctl("mget", "a", "c", "d", "--renew", "12h", status=1) == b"a ok 1\nc miss\nd ok 4\n"
    assert hours(ctl, "a", "d") == [10, 12]
