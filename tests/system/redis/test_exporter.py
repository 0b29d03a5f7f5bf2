"""INFO, as the Prometheus exporter for Redis reads it."""

import subprocess
import urllib.error
import urllib.request

import pytest
from talk import encode

from harness import PATIENCE_S, free_port, wait_until


@pytest.fixture
def scrape(folder):
    """Runs an exporter at its defaults, and gives the samples of one scrape by name and labels."""

    def fetch(port):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE_S) as reply:
                return reply.read().decode()
        except urllib.error.URLError:
            return None

    def scrape(server):
        port, log = free_port(), folder / "exporter.log"
        command = [
            "prometheus-redis-exporter",
            f"--redis.addr=redis://127.0.0.1:{server.resp_port}",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as exporter:
            try:
                text = wait_until(lambda: fetch(port), "the exporter answers")
            finally:
                exporter.kill()
        assert "level=error" not in log.read_text()
        pairs = (line.rpartition(" ") for line in text.splitlines() if line.startswith("redis_"))
        samples = {name.removeprefix("redis_"): float(value) for name, _, value in pairs}
        assert (samples["up"], samples['exporter_last_scrape_error{err=""}']) == (1, 0)
        return samples

    return scrape


def test_it_finds_a_servers_figures(serve_resp, talk, scrape):
    server = serve_resp(memory="16M", durability="sync", log_size="4M", max_connections=50)
    client = talk(server)
    commands = [("set", "a", bytes(50_000)), ("setex", "b", 1000, 1), ("get", "a"), ("get", "x")]
    client.pipeline([*commands, ("select", 2), ("set", "c", 1)])
    samples = scrape(server)
    exact = {
        'db_keys{db="db0"}': 2,
        'db_keys_expiring{db="db0"}': 1,
        'db_keys{db="db2"}': 1,
        'db_keys{db="db15"}': 0,
        'commands_total{cmd="set"}': 2,
        "keyspace_hits_total": 1,
        "keyspace_misses_total": 1,
        "connected_clients": 2,
        "connected_slaves": 0,
        "config_maxclients": 50,
        "memory_max_bytes": 16 << 20,
        "evicted_keys_total": 0,
        "expired_keys_total": 0,
        "rejected_connections_total": 0,
        "aof_last_write_status": 1,
        "slowlog_length": client("slowlog", "len"),
    }
    assert {name: samples[name] for name in exact} == exact
    for name in ("net_input_bytes_total", "net_output_bytes_total"):
        assert 50_000 < samples[name] < 60_000
    assert 50_000 < samples["memory_used_bytes"] < samples["memory_used_rss_bytes"]
    assert samples["cpu_user_seconds_total"] + samples["cpu_sys_seconds_total"] > 0
    assert samples["commands_processed_total"] >= 6 and "uptime_in_seconds" in samples


def test_it_finds_a_primarys_replica(make_cluster, talk, scrape):
    cluster = make_cluster(0, create=False)
    for port in (free_port(), free_port()):
        cluster.add_member(resp_port=port).resp_port = port
    primary, replica = cluster.create(1, 6000).replica_group()
    assert talk(primary).pipeline([("set", "k", 1), ("wait", 1, 0)]) == ["OK", 1]
    wait_until(lambda: talk(replica).info("master_link_status") == "up", "it is following")
    samples = scrape(primary)
    labels = f'slave_ip="127.0.0.1",slave_port="{replica.resp_port}",slave_state="online"'
    assert samples[f"connected_slave_offset_bytes{{{labels}}}"] == samples["master_repl_offset"] > 0
    labels = f'master_host="127.0.0.1",master_port="{primary.resp_port}"'
    assert scrape(replica)[f"master_link_up{{{labels}}}"] == 1


def test_the_rate_of_commands_rises_and_falls(serve_resp, talk):
    client = talk(serve_resp())

    def rate(pings):
        client.send(encode("ping") * pings)
        assert [client.read() for _ in range(pings)] == ["PONG"] * pings
        return int(client.info("instantaneous_ops_per_sec"))

    wait_until(lambda: rate(2000) > 500, "it has counted a busy second")
    wait_until(lambda: rate(0) < 500, "it has counted a quiet second")
