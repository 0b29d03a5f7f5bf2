"""Hashes too large for the comparison with Redis, and their way through disks, copies and tools."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from talk import Error, Null

from harness import free_port, kvctl, program, run


def flat(fields):
    return [word for pair in fields.items() for word in pair]


def whole(say, key="h"):
    reply = say("hgetall", key)
    assert len(reply) == 2 * say("hlen", key)
    return dict(zip(reply[::2], reply[1::2], strict=True))


def numbered(count, value_bytes=20):
    return {b"field%d" % i: b"%0*d" % (value_bytes, i) for i in range(count)}


@pytest.fixture(params=["none", "sync"])
def server(request, serve_resp):
    return serve_resp(durability=request.param)


def test_a_hash_follows_a_dict_as_it_grows_past_the_flat_form_and_shrinks(server, talk):
    say, chance, model = talk(server), random.Random(1), {}
    names = [b"%d" % i + b"n" * chance.choice([0, 0, 0, 9, 150]) for i in range(4000)]
    for step in range(120):
        grows, commands, expected = step < 50 or chance.random() < 0.1, [], []
        for _ in range(8):
            some = chance.choices(names, k=chance.choice([1, 1, 3, 40, 200]))
            if grows:
                pairs = [(name, chance.randbytes(chance.choice([0, 8, 8, 130]))) for name in some]
                commands.append(["hset", "h", *[word for pair in pairs for word in pair]])
                expected.append(len({*some} - model.keys()))
                model.update(pairs)
            else:
                commands.append(["hdel", "h", *some])
                expected.append(sum(model.pop(name, None) is not None for name in some))
            commands.append(["hmget", "h", *some[:5]])
            expected.append([model.get(name, Null("$")) for name in some[:5]])
        assert (say.transaction(*commands) if step % 3 else say.pipeline(commands)) == expected
        if step % 10 == 9:
            assert whole(say) == model
        if step == 49:
            assert say("memory", "usage", "h") > 200_000
    assert say("memory", "usage", "h") < 70_000
    assert say("hdel", "h", *names) == len(model)
    assert say("exists", "h") == 0


def test_a_short_hash_keeps_the_order_of_its_fields(serve_resp, talk):
    say, names = talk(serve_resp()), [b"%d" % (i * 37 % 512) for i in range(512)]
    say("hset", "h", *flat(dict.fromkeys(names, b"v")))
    say("hset", "h", *flat(dict.fromkeys(names[::-2], b"longer")))
    say("hdel", "h", *names[10:60])
    assert say("hkeys", "h") == names[:10] + names[60:]
    assert say("object", "encoding", "h") == b"listpack"


def test_many_names_are_found_in_a_flat_hash_and_deleting_none_is_no_write(serve_resp, talk):
    server, fields, absent = serve_resp(), numbered(3000, 4), [b"x%d" % i for i in range(100)]
    say, watcher = talk(server), talk(server)
    say("hset", "h", *flat(fields))
    assert say("hmget", "h", *absent, *reversed(fields)) == [Null("$")] * 100 + [
        *reversed(fields.values())
    ]
    watcher("watch", "h")
    assert say("hdel", "h", *absent) == 0
    assert watcher.transaction(("hlen", "h")) == [3000]


def test_a_hash_that_outgrows_the_heap_for_packing_says_so_and_can_shrink(serve_resp, talk):
    say, value = talk(serve_resp(memory="128M", resp_memory="64M")), bytes(1 << 20)
    for i in range(15):
        assert say("hset", "h", i, value) == 1
    replies = say.pipeline([("hset", "h", 0, value)] * 18)
    assert replies[:15] == [0] * 15
    assert "a hash of 15 fields needs 45" in replies[-1].text
    assert say.pipeline([("hdel", "h", i) for i in range(5)]) == [1] * 5
    assert say("hset", "h", 5, "short") == 0
    assert say("memory", "usage", "h") < 16 << 20


def test_names_and_values_may_cross_chunks(server, talk):
    say, noise = talk(server), random.Random(2).randbytes
    fields = {noise(65536 - i): noise(100_000 * i) for i in range(4)}
    for name, value in fields.items():
        assert say("hset", "h", name, value) == 1
    assert whole(say) == fields
    assert say("hmget", "h", *fields) == [*fields.values()]
    assert say("hset", "h", "a", 1, bytes(65537), 1) == Error(
        "ERR a field's name has 65537 bytes; the limit is 65536"
    )
    assert say("hlen", "h") == 4


def test_overwriting_leaves_little_garbage_and_logs_only_the_changes(serve_resp, talk):
    server = serve_resp(durability="sync")
    say, fields = talk(server), numbered(20_000)
    say("hset", "h", *flat(fields))
    logged = server.stat("log_written_bytes")
    for start in range(0, 6000, 200):
        say.pipeline([("hincrby", "h", f"count{i % 50}", 1) for i in range(start, start + 200)])
        assert say("memory", "usage", "h") < 2_000_000  # 800,000 are live
    # At worst each is synced alone, in whole blocks.
    assert server.stat("log_written_bytes") - logged < 6000 * 8192
    server.kill()
    assert whole(talk(server.start())) == fields | {b"count%d" % i: b"120" for i in range(50)}


def test_two_clients_count_in_one_hash(server, talk):
    talk(server)("hset", "long", *flat(numbered(4000)))

    def count(_):
        say = talk(server)
        return [say("hincrby", key, "n", 1) for _ in range(150) for key in ("short", "long")]

    with ThreadPoolExecutor() as pool:
        ours, theirs = pool.map(count, range(2))
    assert sorted(ours + theirs) == sorted([*range(1, 301)] * 2)


def test_a_scan_meets_each_field_that_stays_whatever_else_changes(serve_resp, talk):
    say, staying = talk(serve_resp()), numbered(5000)
    say("hset", "h", *flat(staying))
    cursor, seen, pages = b"0", Counter(), 0
    while not pages or cursor != b"0":
        cursor, page = say("hscan", "h", cursor, "count", 100, "match", "field*")
        assert len(page) <= 200
        seen.update(page[::2])
        pages += 1
        say("hset", "h", *flat({b"new%d.%d" % (pages, i): b"x" for i in range(300)}))
        say("hdel", "h", *[b"new%d.%d" % (pages - 1, i) for i in range(300)])
    assert seen.keys() == staying.keys()
    assert sum(seen.values()) <= len(staying) + pages < 5100


@pytest.mark.parametrize("count", [10, 200])
def test_random_fields_are_distinct_unless_repeats_are_asked_for(serve_resp, talk, count):
    say, fields = talk(serve_resp()), numbered(count, 1000)
    say("hset", "h", *flat(fields))
    drawn = Counter(say.pipeline([("hrandfield", "h")] * 100 * count))
    assert drawn.keys() == fields.keys()
    assert max(drawn.values()) < 300
    assert len({*say("hrandfield", "h", 7)}) == 7
    assert sorted(say("hrandfield", "h", count + 1)) == sorted(fields)
    pairs = say("hrandfield", "h", -3 * count, "withvalues")
    assert [fields[name] for name in pairs[::2]] == pairs[1::2]
    assert len(pairs) == 6 * count
    assert say("hrandfield", "none") == Null("$")


def test_a_reply_that_would_never_end_is_refused(serve_resp, talk):
    say = talk(serve_resp(memory="8M"))
    say("hset", "h", "f", bytes(60_000))
    assert say("hrandfield", "h", -(2**40), "withvalues").text.startswith("ERR the reply is over")
    assert say("hmget", "h", *["f"] * 2000).text.startswith("ERR the reply is over")


SHAPES = {"tiny": numbered(2), "inline": numbered(500), "long": numbered(9000)}


def store_shapes(say):
    for key, fields in SHAPES.items():
        last = next(reversed(fields))
        say("hset", key, *flat(fields | {last: b"old"}))
        say("hset", key, last, fields[last])
        assert say("expire", key, 10_000) == 1


def expect_shapes(say):
    for key, fields in SHAPES.items():
        assert say("get", key).text.startswith("WRONGTYPE")
        assert whole(say, key) == fields
        assert 0 < say("ttl", key) <= 10_000


def test_hashes_come_back_from_the_log_the_index_a_backup_and_a_repair(serve_resp, talk, folder):
    server = serve_resp(durability="sync", data_dir=folder / "data", backup_dir=folder / "backups")
    store_shapes(talk(server))
    for end in (server.kill, server.stop):
        end()
        expect_shapes(talk(server.start()))
    backup = kvctl(server.url("local"), "backup").stdout.decode().strip()
    expect_shapes(talk(serve_resp(durability="sync", data_dir=backup)))
    server.stop()
    run(program("kvserver"), "--repair", "--data-dir", folder / "data")
    expect_shapes(talk(serve_resp(durability="sync", data_dir=folder / "data.repaired")))


def test_hashes_reach_replicas_by_the_log_and_by_a_full_copy(make_cluster, talk):
    cluster = make_cluster(0, create=False)

    def add_member():
        member = cluster.add_member(resp_port=(port := free_port()))
        member.resp_port = port
        return member

    first, second = add_member(), add_member()
    cluster.create(1)
    store_shapes(talk(cluster.primary()))
    third = add_member()
    cluster.ctl("add", "--to", 1, third.address)
    for successor in (second if cluster.primary() is first else first, third):
        cluster.ctl("failover", successor.address)
        expect_shapes(talk(successor))


def test_a_dump_holds_hashes_as_objects_and_loads_them_again(serve_resp, talk, folder):
    source, target = serve_resp(), serve_resp()
    store_shapes(talk(source))
    odd = {b"\xff": b"", b"a\0": b'"\n'}
    talk(source)("hset", "odd", *flat(odd))
    kvctl(source.url("local"), "dump", folder / "dump")
    lines = {line["key"]: line for line in map(json.loads, (folder / "dump").open())}
    assert lines["tiny"]["hash"] == {"field0": "0" * 20, "field1": "0" * 19 + "1"}
    assert lines["odd"]["hash_base64"] == {"/w==": "", "YQA=": "Igo="}
    kvctl(target.url("local"), "load", folder / "dump")
    expect_shapes(talk(target))
    assert whole(talk(target), "odd") == odd


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ('"hash": {}', "at least one field"),
        ('"hash": ["a", "b"]', "must be an object"),
        ('"hash": {"n": 1}', 'value of "n" in "hash" must be a string'),
        ('"hash": {"a": "b"}, "value": "c"', "only one of"),
        ('"hash_base64": {"a b": ""}', "not valid base64"),
        ('"hash_base64": {"YQ==": "", "YQ": ""}', "the same name"),
    ],
)
def test_a_bad_hash_in_a_dump_is_named(serve_resp, folder, rest, cause):
    (folder / "dump").write_text(f'{{"key": "k", {rest}}}\n')
    done = kvctl(serve_resp().url("local"), "load", folder / "dump")
    assert done.returncode == 2
    assert cause in done.stderr.decode()


def test_kvctl_reads_and_writes_hashes(serve_resp, talk):
    server = serve_resp(durability="sync")
    url = server.url("local")
    kvctl(url, "put-hash", "h", "a", "1", "b c", "2")
    assert talk(server)("hincrby", "h", "a", 1) == 2
    assert kvctl(url, "get-hash", "h").stdout == b'a 2\n"b c" 2\n'
    partly = kvctl(url, "get-hash", "h", "x", "a")
    assert (partly.returncode, partly.stdout) == (1, b"a 2\n")
    assert kvctl(url, "scan").stdout == b'h a 2\nh "b c" 2\n'
    assert kvctl(url, "stat", "h").stdout.endswith(b"type hash\n")
    assert b"holds a hash" in kvctl(url, "get", "h").stderr
