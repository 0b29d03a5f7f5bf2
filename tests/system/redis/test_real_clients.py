"""The programs and libraries that people already have, at their defaults."""

import subprocess

import pytest
from talk import encode

from harness import PATIENCE_S, run


@pytest.mark.parametrize("library", ["redis-py", "ioredis"])
def test_libraries(serve_resp, run_client, library):
    run_client(library, "single", serve_resp().resp_port)


def test_redis_cli_loads_from_a_pipe_and_scans(serve_resp):
    port = serve_resp(durability="sync", log_size="4M").resp_port
    keys = [f"key{i}" for i in range(2000)]
    done = subprocess.run(
        ["redis-cli", "-p", str(port), "--pipe"],
        input=b"".join(encode("set", key, key) for key in keys),
        capture_output=True,
        timeout=PATIENCE_S,
        check=True,
    )
    assert b"errors: 0, replies: 2000" in done.stdout
    assert sorted(run("redis-cli", "-p", port, "--scan").stdout.split()) == sorted(keys)
    assert run("redis-cli", "-3", "-p", port, "get", "key7").stdout == "key7\n"


@pytest.mark.parametrize("io_uring", ["auto", "off"])
def test_redis_benchmark(serve_resp, talk, io_uring):
    server = serve_resp(io_uring=io_uring)
    tests = "ping,set,get,incr,mset"
    done = run("redis-benchmark", "-p", server.resp_port, "-n", 2000, "-P", 8, "-t", tests, "--csv")
    assert (len(done.stdout.splitlines()), done.stderr) == (7, "")
    assert int(talk(server)("get", "counter:__rand_int__")) >= 2000
