"""kvbench does the work that it names, and notices wrong answers. No test here judges speed."""

import json
import random
import subprocess
import time
from collections import OrderedDict

import pytest

from harness import PATIENCE_S, program, run, wait_until

FIRST_KEY, SECOND_KEY = "bench:0000000000", "bench:0000000001"


def bench(url, options, status=0):
    done = run(program("kvbench"), "-s", url, "--json", *options.split(), check=False)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if done.stdout else done.stderr


def test_it_loads_its_keys_and_reports_the_named_figures(serve, transport):
    server = serve()
    result = bench(server.url(transport), "--keys 50 --value-size 100 --ops 201 --clients 2")
    assert (result["ops"], result["errors"], result["hit_ratio"]) == (201, 0, 1)
    assert result["transport"] == transport
    assert server.stat("keys") == 50
    assert result["bytes_per_s"] == pytest.approx(100 * result["ops_per_s"])
    assert 0 < result["p50_us"] <= result["p99_us"] <= result["p999_us"] <= result["max_us"]
    assert (result["round_trips_per_op"] == 0) == (transport == "local")


@pytest.mark.rdma
def test_the_token_cache_decides_the_round_trips(serve):
    url = serve().url("rdma")
    cold = bench(url, "--keys 10 --ops 100 --warmup 200 --token-cache 0")
    warm = bench(url, "--keys 10 --ops 100 --warmup 200")
    assert (cold["warm_ratio"], warm["warm_ratio"]) == (0, 1)
    assert cold["round_trips_per_op"] > 1.9 > 1.1 > warm["round_trips_per_op"]


@pytest.mark.parametrize("way", ["", "--batch 7 --register", "--clients 2 --in-flight 5 --batch 3"])
@pytest.mark.parametrize(
    ("workload", "reads", "writes"),
    [
        ("put", 0, 1),
        ("insert", 0, 1),
        ("a", 0.5, 0.5),
        ("b", 0.95, 0.05),
        ("d", 0.95, 0.05),
        ("f", 1, 0.5),
    ],
)
def test_each_mix_has_its_proportions(ctl, workload, reads, writes, way):
    result = bench(ctl.url, f"--workload {workload} --keys 100 --ops 4000 {way}")
    assert result["reads"] / 4000 == pytest.approx(reads, abs=0.03)
    assert result["writes"] / 4000 == pytest.approx(writes, abs=0.03)
    assert result["hit_ratio"] == (1 if reads else 0)
    assert ctl.server.stat("requests_put") == 100 + result["writes"]
    assert ctl.server.stat("keys") == 100 + (result["writes"] if workload in ("d", "insert") else 0)


def test_scans_need_a_disk(ctl, ctl_for):
    result = bench(ctl_for(durability="async").url, "--workload e --keys 300 --ops 200")
    assert result["hit_ratio"] == 1
    assert result["bytes_per_s"] > 10 * 1000 * result["ops_per_s"]
    assert bench(ctl.url, "--workload e --keys 10 --ops 200", status=1)["errors"] == 1


def test_the_cache_mix_uses_every_command(ctl):
    result = bench(ctl.url, "--workload cache --keys 500 --ops 3000 --ttl 1h --clients 2")
    assert 0.5 < result["hit_ratio"] < 1
    assert result["conflicts"] > 0
    assert ctl.server.stat("requests_increment") > 0
    assert ctl.server.stat("requests_delete") > 0
    records = [json.loads(line) for line in ctl("dump").splitlines()]
    assert all(len(record["key"]) == 36 and record["ttl_ms"] for record in records)
    assert len({len(record.get("value_base64", "")) for record in records}) > 50


def test_zipf_favours_the_first_key_as_its_law_says(ctl):
    bench(ctl.url, "--keys 1000 --ops 0")
    ctl("del", FIRST_KEY)
    share = 1 / sum(rank**-0.99 for rank in range(1, 1001))
    for name, expected in (("zipf", share), ("uniform", 0.001)):
        result = bench(ctl.url, f"--keys 1000 --ops 100000 --no-load --distribution {name}")
        assert 1 - result["hit_ratio"] == pytest.approx(expected, rel=0.05, abs=0.0005)


@pytest.mark.parametrize("damage", ["last byte", "cut", "another key's", "two writes"])
def test_a_wrong_value_is_an_error(ctl, damage):
    bench(ctl.url, "--keys 2 --value-size 67 --ops 0 --seed 2")
    older = ctl("get", FIRST_KEY)
    bench(ctl.url, "--keys 2 --value-size 67 --ops 0")
    value = ctl("get", FIRST_KEY)
    wrong = {
        "last byte": value[:-1] + bytes([value[-1] ^ 1]),
        "cut": value[:-1],
        "another key's": ctl("get", SECOND_KEY),
        "two writes": value[:32] + older[32:],
    }
    ctl("put", FIRST_KEY, stdin=wrong[damage])
    result = bench(ctl.url, "--keys 1 --value-size 67 --ops 10 --no-load", status=1)
    assert result["errors"] == result["mismatches"] == 10


def test_a_fixed_rate_counts_the_queue_behind_a_stall(ctl, cleanup):
    options = "--workload put --keys 1 --ops 3000 --rate 1000 --timeout 100s --json --histogram"
    command = [program("kvbench"), "-s", ctl.url, *options.split()]
    process = cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    cleanup.callback(process.kill)
    wait_until(lambda: ctl.server.stat("requests_put") > 2, "the run has begun")
    ctl.server.freeze()
    time.sleep(1)
    ctl.server.thaw()
    result = json.loads(process.communicate(timeout=PATIENCE_S)[0])
    assert result["seconds"] >= 2.99
    assert sum(count for _, count in result["histogram"]) == 3000
    # Only one put was in flight, but hundreds fell due.
    assert sum(count for top_us, count in result["histogram"] if top_us > 500_000) > 100


def lru_hit_ratio(accesses, capacity):
    cache, hits = OrderedDict(), 0
    for block in accesses:
        hits += cache.pop(block, False)
        cache[block] = True
        if len(cache) > capacity:
            cache.popitem(last=False)
    return hits / len(accesses)


def test_a_trace_is_replayed_beside_exact_lru(ctl, folder):
    ids = [random.getrandbits(63) for _ in range(300)]
    requests = [random.choices(ids, k=10) for _ in range(100)]
    accesses = [block for request in requests for block in request]
    trace = folder / "trace.jsonl"
    trace.write_text("".join(json.dumps({"t": 0, "hash_ids": r}) + "\r\n" for r in requests))

    result = bench(ctl.url, f"--trace {trace}")
    assert result["lru_blocks"] == len(set(accesses))
    assert result["hit_ratio"] == result["lru_hit_ratio"] == lru_hit_ratio(accesses, 300)
    again = bench(ctl.url, f"--trace {trace} --lru-blocks 40")
    assert again["hit_ratio"] == result["hit_ratio"]
    assert again["lru_hit_ratio"] == lru_hit_ratio(accesses, 40)

    trace.write_text('{"hash_ids": [1]}\n{"ids": [2]}\n')
    assert "line 2" in bench(ctl.url, f"--trace {trace}", status=2)


def test_a_hit_that_follows_a_miss_in_its_request_is_not_leading(ctl, folder):
    trace = folder / "trace.jsonl"
    trace.write_text('{"hash_ids": [1, 2, 3]}\n{"hash_ids": [1, 4, 3]}\n{"hash_ids": [2, 3]}\n')
    result = bench(ctl.url, f"--trace {trace}")
    assert result["hit_ratio"] == 4 / 8
    assert result["leading_hit_ratio"] == result["lru_leading_hit_ratio"] == 3 / 8


def test_a_trace_may_spell_its_ids_as_floats_or_text(ctl, folder):
    trace = folder / "trace.jsonl"
    trace.write_text('{"hash_ids": [1, 2]}\n{"hash_ids": [1.0, "2"]}\n')
    assert bench(ctl.url, f"--trace {trace}")["hit_ratio"] == 0.5
    for inexact in ("1.5", "1e18"):
        trace.write_text(f'{{"hash_ids": [{inexact}]}}')
        assert "only integers" in bench(ctl.url, f"--trace {trace}", status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--workload z", "unknown workload"),
        ("--keys 0", "at least 1"),
        ("--distribution normal", "uniform or zipf"),
        ("--value-size 513M", "at most"),
        ("--value-size 512M --batch 1000", "lower --clients"),
        ("--workload e --batch 2", "one at a time"),
        ("--trace file --clients 2", "does not apply"),
        ("--keys 100 --value-size 64M", "loading the keys"),
    ],
)
def test_a_run_that_cannot_start_says_why(ctl, options, message):
    assert message in bench(ctl.url, options, status=2)


@pytest.mark.parametrize("option", ["--duration", "--ttl", "--timeout"])
def test_a_time_needs_its_unit(ctl, option):
    done = run(program("kvbench"), "-s", ctl.url, "--keys", 1, "--ops", 1, option, 60, check=False)
    assert done.returncode == 2 and f"{option} takes a time with a unit" in done.stderr
