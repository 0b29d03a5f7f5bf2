"""The online store, loaded by a FeatureStore. Feast's own SQLite store is the reference."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pandas
import pytest
import rdmakv
from feast import Entity, FeatureService, FeatureStore, FeatureView, Field, FileSource, RepoConfig
from feast import types as kinds
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from feast.value_type import ValueType

from harness import PATIENCE_S, free_port, wait_until

NOW = datetime.now(timezone.utc).replace(microsecond=0)  # SQLite keeps only seconds
HOUR = timedelta(hours=1)
COLUMNS = {
    "trips": (kinds.Int64, lambda n: n),
    "rate": (kinds.Float32, lambda n: n / 4),
    "score": (kinds.Float64, lambda n: None if n == 2 else n / 3),
    "name": (kinds.String, lambda n: "é" * 100 * n),
    "photo": (kinds.Bytes, lambda n: bytes(range(n))),
    "active": (kinds.Bool, lambda n: n % 2 == 1),
    "joined": (kinds.UnixTimestamp, lambda n: NOW - n * HOUR),
    "vector": (kinds.Array(kinds.Float64), lambda n: [n / 2] * n),
    "tags": (kinds.Array(kinds.String), lambda n: ["a", str(n)]),
}
STATS = [f"stats:{name}" for name in COLUMNS]


class Repo:
    """A feature repository with two views, one of which has a compound key."""

    def __init__(self, folder, online_store, project="rides", **registry):
        folder.mkdir()
        drivers = range(6)  # each has an hour older features than the last
        table = {name: [make(n) for n in drivers] for name, (_, make) in COLUMNS.items()}
        table |= {"driver": drivers, "city": "Oslo" * 200, "at": [NOW - n * HOUR for n in drivers]}
        self.table = pandas.DataFrame(table)
        self.table.to_parquet(folder / "stats.parquet")
        source = FileSource(path=str(folder / "stats.parquet"), timestamp_field="at")
        driver = Entity(name="driver", value_type=ValueType.INT64)
        city = Entity(name="city", value_type=ValueType.STRING)
        schema = [Field(name=name, dtype=kind) for name, (kind, _) in COLUMNS.items()]
        self.stats = FeatureView(
            name="stats", entities=[driver], schema=schema, source=source, ttl=3.5 * HOUR
        )
        self.local = FeatureView(
            name="stats_local", entities=[driver, city], schema=schema[:2], source=source
        )
        self.objects = [driver, city, self.stats, self.local]
        config = RepoConfig(
            project=project,
            provider="local",
            registry={"path": str(folder / "registry.db"), **registry},
            online_store=online_store,
            entity_key_serialization_version=3,
            repo_path=folder,
        )
        self.store = FeatureStore(config=config)
        self.online = self.store._get_provider().online_store

    def apply(self):
        self.store.apply(self.objects)
        return self

    def materialize(self):
        self.apply().store.materialize(NOW - 24 * HOUR, NOW + HOUR)
        return self

    def write(self, *rows):
        """Each row is a driver, an event time and integer features."""
        data = [
            (key(driver), {name: Value(int64_val=n) for name, n in values.items()}, when, None)
            for driver, when, values in rows
        ]
        self.online.online_write_batch(self.store.config, self.stats, data, None)

    def read(self, driver):
        ((when, values),) = self.online.online_read(self.store.config, self.stats, [key(driver)])
        return when, values and {name: value.int64_val for name, value in values.items()}

    def get(self, features, drivers, **options):
        rows = [{"driver": driver, "city": "Oslo" * 200} for driver in drivers]
        return self.store.get_online_features(features, rows, **options)


def key(driver):
    return EntityKey(join_keys=["driver"], entity_values=[Value(int64_val=driver)])


@pytest.fixture
def repo(folder, cleanup):
    def repo(url=None, project="rides", registry=None, **settings):
        place = folder / f"repo{len(list(folder.iterdir()))}"
        online_store = {"type": "sqlite", "path": str(place / "online.db")}
        if url:
            online_store = {"type": "rdmakv.feast.RdmakvOnlineStore", "url": url}
            online_store |= {"timeout": PATIENCE_S, **settings}
        made = Repo(place, online_store, project, **(registry or {}))
        cleanup.callback(lambda: asyncio.run(made.store.close()))
        return made

    return repo


def test_feasts_own_redis_store_works_unchanged_on_the_redis_port(serve, repo, folder):
    port = free_port()
    server = serve(resp_port=port)
    settings = {"type": "redis", "connection_string": f"127.0.0.1:{port}"}
    ours, reference = Repo(folder / "redis", settings).materialize(), repo().materialize()
    both, drivers = [*STATS, "stats_local:rate"], [5, 99, 0, 2, 5, 3]
    got = ours.get(both, drivers, full_feature_names=True)
    assert got.to_dict() == reference.get(both, drivers, full_feature_names=True).to_dict()
    assert got.to_dict()["stats__trips"] == [5, None, 0, 2, 5, 3]
    ours.store.teardown()
    assert server.stat("keys") == 0


@pytest.mark.parametrize("way", ["local", "tcp"])
def test_responses_equal_those_of_the_sqlite_store(server, repo, way):
    ours, reference = repo(server.url(way)).materialize(), repo().materialize()
    for one in (ours, reference):
        one.write((7, NOW, {"trips": 70}))  # a row that lacks most features
    both = [*STATS, "stats_local:rate"]
    for features, drivers, options in (
        (STATS, [5, 99, 0, 2, 5, 7, 3], {}),
        (STATS[::-2], [1], {"include_feature_view_version_metadata": True}),
        (STATS, [98, 99], {}),
        (both, [4, 4, 99, 1, 7], {"full_feature_names": True}),
    ):
        got = ours.get(features, drivers, **options)
        assert got.proto == reference.get(features, drivers, **options).proto
    assert got.to_dict()["stats__trips"] == [4, 4, None, 1, 70]
    assert got.to_dict()["stats_local__rate"] == [1, 1, None, 0.25, None]


def test_statuses_are_counted_as_the_sqlite_store_counts_them(server, repo, monkeypatch):
    counts = []
    monkeypatch.setattr("feast.metrics.track_feature_statuses", lambda *some: counts.append(some))
    for one in (repo(server.url("local")), repo()):
        one.materialize().write((7, NOW, {"trips": 70}))
        one.get(STATS, [0, 5, 5, 7, 99])
    assert [count for count in counts if any(count[1:])] == [("stats", 10, 17, 18)] * 2


def test_a_request_is_one_batch_whatever_its_views(server, repo, monkeypatch):
    ours = repo(server.url("tcp")).materialize()
    sizes, run = [], rdmakv.Client._run

    def count(client, batch):
        sizes.append(len(run(client, batch).statuses()))
        return batch

    monkeypatch.setattr(rdmakv.Client, "_run", count)
    ours.get(["stats:trips", "stats_local:rate"], [*range(500), 3])
    assert sizes == [1000]


def test_the_latest_event_stays_and_keeps_features_that_it_lacks(server, repo):
    ours = repo(server.url("local"))
    assert ours.read(1) == (None, None)
    ours.write((1, NOW, {"trips": 2, "rate": 2}), (1, NOW - HOUR, {"trips": 1}))
    ours.write((1, NOW - timedelta(microseconds=1), {"trips": 0}))
    assert ours.read(1) == (NOW, {"trips": 2, "rate": 2})
    ours.write((1, NOW.replace(tzinfo=None), {"rate": 3}))
    assert ours.read(1) == (NOW, {"trips": 2, "rate": 3})
    ours.write((1, (NOW + HOUR).astimezone(timezone(-5 * HOUR)), {"score": 4, "trips": 4}))
    assert ours.read(1) == (NOW + HOUR, {"trips": 4, "rate": 3, "score": 4})


def test_writers_that_race_lose_no_update(server, repo):
    ours, names, drivers = repo(server.url("tcp")), list(COLUMNS)[:4], range(2500)
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: ours.write(*((n, NOW, {name: n}) for n in drivers)), names))
    assert all(ours.read(n) == (NOW, dict.fromkeys(names, n)) for n in drivers)


def test_the_asynchronous_calls_agree_with_the_others(server, repo):
    ours = repo(server.url("tcp")).apply()

    async def use():
        await ours.store.write_to_online_store_async("stats", ours.table)
        rows = await ours.online.online_read_async(ours.store.config, ours.stats, [key(3)])
        assert rows[0][1]["trips"].int64_val == 3
        return await ours.store.get_online_features_async(STATS, [{"driver": 3}, {"driver": 9}])

    got = asyncio.run(use()).to_dict()
    assert got["trips"] == [3, None]
    assert got == ours.store.get_online_features(STATS, [{"driver": 3}, {"driver": 9}]).to_dict()


def test_a_forked_worker_reads_and_writes(server, repo):
    ours = repo(server.url("tcp"))
    ours.write((1, NOW, {"trips": 1}))
    if (child := os.fork()) == 0:
        try:
            ours.write((2, NOW, ours.read(1)[1]))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert ours.read(2) == (NOW, {"trips": 1})


def test_deletion_takes_only_that_view_or_project(server, client, repo):
    url = server.url("local")
    others = [repo(url, "rides_2").materialize(), repo(url, prefix="team/").materialize()]
    before = set(client.scan_keys())
    ours = repo(url).materialize()
    service = FeatureService(name="fast", features=[ours.stats[["rate"]]], precompute_online=True)
    ours.online.write_precomputed_vector(ours.store.config, service.name, "rides", key(1), b"v")
    assert ours.online.read_precomputed_vectors(ours.store.config, "fast", "rides", [key(1)]) == [
        b"v"
    ]
    ours.store.apply([], objects_to_delete=[ours.stats], partial=False)
    assert ours.read(1) == (None, None)
    assert ours.get(["stats_local:trips"], [1]).to_dict()["trips"] == [1]
    ours.store.teardown()
    assert set(client.scan_keys()) == before
    assert all(other.get(STATS, [1]).to_dict()["trips"] == [1] for other in others)


def test_each_version_of_a_view_has_its_own_rows(server, repo):
    ours = repo(server.url("local"), registry={"enable_online_feature_view_versioning": True})
    ours.materialize()
    changed = FeatureView(
        name="stats",
        entities=ours.objects[:1],
        schema=[Field(name="trips", dtype=kinds.Int64)],
        source=ours.stats.batch_source,
    )
    ours.store.apply([changed])
    ours.store.write_to_online_store("stats", ours.table.assign(trips=50))
    assert ours.get(["stats:trips"], [1]).to_dict()["trips"] == [50]
    assert ours.get(["stats@v0:trips"], [1]).to_dict()["trips"] == [1]


def test_settings_apply_and_a_foreign_value_raises(server, client, repo):
    ours = repo(server.url("local"), prefix="team/", ttl=1000)
    ours.write((1, NOW, {"trips": 1}))
    (name,) = client.scan_keys("team/feast/rides/stats/")
    assert 0 < client.info(name).ttl <= 1000
    for value in (b"", b"not a row", client.get(name)[:-4]):
        client.put(name, value)
        with pytest.raises(rdmakv.CorruptError, match="not a row of features"):
            ours.read(1)
    for settings in ({"ttl": -1}, {"timeout": 0}, {"adress": "rkv://localhost"}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            repo(server.url("local"), **settings)


@pytest.mark.parametrize("trouble", ["absent", "killed", "frozen"])
def test_calls_raise_while_the_server_is_down(serve, repo, trouble):
    server = serve(start=trouble != "absent")
    ours = repo(server.url("tcp"), timeout=1).apply()

    def works():
        try:
            ours.write((1, NOW, {"trips": 1}))
            return ours.get(STATS, [1]).to_dict()["trips"] == [1]
        except rdmakv.Error:
            return False

    if trouble != "absent":
        wait_until(works, "a row is stored")
        server.kill() if trouble == "killed" else server.freeze()
    for call in (lambda: ours.get(STATS, [1]), lambda: ours.write((1, NOW, {"trips": 2}))):
        with pytest.raises((rdmakv.UnavailableError, rdmakv.TimedOutError)):
            call()
    server.thaw() if trouble == "frozen" else server.start()
    wait_until(works, "the store is back")


def test_rows_outlive_a_server_with_a_disk(serve, repo):
    server = serve(durability="sync")
    ours = repo(server.url("local")).materialize()
    ours.write((1, NOW, {"trips": 10}))
    before = ours.get(STATS, range(7)).to_dict()
    server.kill()
    server.start()
    assert ours.get(STATS, range(7)).to_dict() == before
    assert before["trips"] == [0, 10, 2, 3, 4, 5, None]


def test_the_store_follows_a_failover(make_cluster, repo):
    cluster = make_cluster(1, 1, min_copies=1)
    primary, _ = cluster.replica_group()
    ours = repo(cluster.url("tcp", primary)).materialize()
    primary.kill()
    assert ours.get(STATS, [1, 9]).to_dict()["trips"] == [1, None]
    ours.write((1, NOW, {"trips": 10}), (9, NOW, {"trips": 90}))
    assert ours.get(STATS, [1, 9]).to_dict()["trips"] == [10, 90]
