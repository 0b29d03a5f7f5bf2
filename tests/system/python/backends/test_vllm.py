"""The tier, loaded by vLLM's own offloading spec and driven by its tiering manager."""

import random
import uuid

import pytest
import rdmakv
from vllm.v1.kv_offload import config as host
from vllm.v1.kv_offload.base import (
    LookupResult,
    ReqContext,
    ScheduleEndContext,
    StoreTrigger,
    make_offload_key,
)
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from harness import PATIENCE_S, wait_until

CHUNK_BYTES = 256 << 10
KEYS = [make_offload_key(bytes([number]) * 32, 0) for number in range(4)]
TRIGGER = StoreTrigger.ON_COMPUTE


class Engine:
    """One engine's offloading, with the test in the place of the scheduler and the GPU."""

    def __init__(self, url, model="org/m", dtype="bfloat16", layout="NHD", tp=1, **settings):
        tier = {"type": "Tier", "module_path": "rdmakv.vllm", "url": url, "timeout": PATIENCE_S}
        config = host.OffloadingConfig(
            groups=(host.OffloadingGroupConfig(16, ("layer0", "layer1"), 0),),
            worker_kv_bytes_per_block=CHUNK_BYTES // tp,
            enable_kv_cache_events=False,
            extra_config={
                "cpu_bytes_to_use": 8 * CHUNK_BYTES,
                "secondary_tiers": [tier | settings],
            },
            engine_id=uuid.uuid4().hex,
            model=host.OffloadingModelConfig(model, dtype),
            cache=host.OffloadingCacheConfig(16, 1),
            parallel=host.OffloadingParallelConfig(0, tp, tp, tp, 1, 1, 1, 0, 1, None, False),
            kv_cache_layout=layout,
        )
        self.manager = TieringOffloadingSpec(config).get_manager()
        (self.tier,) = self.manager.secondary_tiers

    def chunk(self, number):
        pool = self.manager.primary_tier.get_kv_memoryview().cast("B")
        return pool[number * CHUNK_BYTES :][:CHUNK_BYTES]

    def request(self):
        request = ReqContext(uuid.uuid4().hex)
        self.manager.on_new_request(request)
        return request

    def step(self, *requests):
        """Whether work is left."""
        live = [request.req_id for request in requests]
        return self.manager.on_schedule_end(ScheduleEndContext((), (), live))

    def settle(self, *requests):
        wait_until(lambda: not self.step(*requests), "the jobs have ended")

    def store(self, keys, settle=True):
        """Gives the bytes that it made up for each key."""
        request, values = self.request(), [random.randbytes(CHUNK_BYTES) for _ in keys]
        plan = self.manager.prepare_store(keys, request, trigger=TRIGGER)
        for number, value in zip(plan.store_spec.chunk_ids, values, strict=True):
            self.chunk(int(number))[:] = value
        self.manager.complete_store(keys, request, trigger=TRIGGER)
        self.manager.on_request_finished(request)
        if settle:
            self.settle()
        return values

    def look_up(self, keys, request):
        """The leading keys that some tier has."""

        def answers():
            found = [self.manager.lookup(key, request) for key in keys]
            self.step(request)
            return LookupResult.RETRY not in found and found

        found = [*wait_until(answers, "the lookups have ended"), LookupResult.MISS]
        return keys[: found.index(LookupResult.MISS)]

    def load(self, keys, after_lookup=lambda: None):
        """The bytes of the leading keys, once they are in the CPU tier."""
        request = self.request()
        hits = self.look_up(keys, request)
        after_lookup()
        self.manager.commit_hits(hits, request)
        self.settle(request)
        hits = self.look_up(keys, request)
        assert all(self.manager.lookup(key, request) is LookupResult.HIT for key in hits)
        numbers = self.manager.prepare_load(hits, request).chunk_ids
        values = [bytes(self.chunk(int(number))) for number in numbers]
        self.manager.complete_load(hits, request)
        self.manager.on_request_finished(request)
        return values


@pytest.fixture
def engine(cleanup):
    running = []
    cleanup.callback(lambda: [one.manager.shutdown() for one in running])

    def engine(*arguments, restart=False, **options):
        if restart:
            running.pop().manager.shutdown()
        running.append(Engine(*arguments, **options))
        return running[-1]

    return engine


@pytest.mark.parametrize("way", ["local", "tcp"])
def test_a_restarted_engine_finds_its_chunks(server, engine, way, monkeypatch):
    monkeypatch.setattr("rdmakv.vllm._BATCH_BYTES", 2 * CHUNK_BYTES)  # so that jobs are divided
    values = engine(server.url(way)).store(KEYS[2::-1])
    again = engine(server.url(way), restart=True)
    assert again.load(KEYS) == values[::-1]
    again.tier._reader.client().unregister(again.tier._pool)  # so it was registered


def test_chunks_are_shared_only_where_their_bytes_mean_the_same(server, engine):
    url = server.url("local")
    values = engine(url).store(KEYS)
    for other in ({"model": "n"}, {"dtype": "float16"}, {"layout": "HND"}, {"tp": 2}):
        assert engine(url, **other).load(KEYS) == [], other
    assert engine(url, prefix="team/").load(KEYS) == []
    assert engine(url).load([make_offload_key(bytes(32), 1)]) == []
    assert engine(url, access_mode="read", locality="REMOTE").load(KEYS) == values


@pytest.mark.parametrize("fate", ["evicted", "cut short"])
def test_a_chunk_lost_after_its_lookup_ends_the_prefix(server, client, engine, fate):
    values = engine(server.url("local")).store(KEYS)
    (name,) = (name for name in client.scan_keys() if name.endswith(KEYS[2].hex().encode()))

    def lose():
        client.delete(name) if fate == "evicted" else client.put(name, values[2][:-1])

    assert engine(server.url("local")).load(KEYS, after_lookup=lose) == values[:2]


def test_a_load_with_no_room_in_the_cpu_tier_ends_with_nothing(server, engine):
    values = engine(server.url("local")).store(KEYS)
    reader = engine(server.url("local"))
    request, filler = reader.request(), reader.request()
    reader.manager.commit_hits(reader.look_up(KEYS, request), request)
    others = [make_offload_key(bytes([number]) * 32, 0) for number in range(10, 18)]
    assert reader.manager.prepare_store(others, filler, trigger=TRIGGER).keys_to_store == others
    reader.settle(request)
    assert reader.look_up(KEYS, request) == []
    reader.manager.complete_store(others, filler, trigger=TRIGGER, success=False)
    assert reader.load(KEYS) == values


def test_a_reset_waits_for_the_stores_in_flight(server, engine):
    writer = engine(server.url("tcp"))
    values = writer.store(KEYS, settle=False)
    writer.manager.reset_cache()
    assert engine(server.url("tcp")).load(KEYS) == values


def test_bad_settings_raise_at_the_start(server, engine, monkeypatch):
    with pytest.raises(rdmakv.InvalidError):
        engine("redis://localhost")
    with pytest.raises(TypeError, match="adress"):
        engine(server.url("local"), adress="")
    monkeypatch.setattr("rdmakv._native.VALUE_BYTES_MAX", CHUNK_BYTES - 1)
    with pytest.raises(rdmakv.TooLargeError, match="lower block_size"):
        engine(server.url("local"))


@pytest.mark.parametrize("trouble", ["absent", "killed", "frozen"])
def test_the_engine_goes_on_while_the_server_is_down(serve, engine, trouble):
    server = serve(start=trouble != "absent")
    url, timeout = server.url("tcp"), 2 if trouble == "frozen" else 10 * PATIENCE_S
    writer, reader = (engine(url, timeout=timeout) for _ in range(2))

    def works():
        keys = [make_offload_key(random.randbytes(32), 0)]
        return writer.store(keys) == reader.load(keys)

    if trouble != "absent":
        wait_until(works, "a chunk is stored")
        writer.store(KEYS[:2])
        fail = server.kill if trouble == "killed" else server.freeze
        assert reader.load(KEYS, after_lookup=fail) == []
    values = writer.store(KEYS[2:])
    assert writer.load(KEYS[2:]) == values  # from its own CPU tier
    assert reader.load(KEYS[2:]) == []
    server.thaw() if trouble == "frozen" else server.start()
    wait_until(works, "the cache is back")


@pytest.mark.parametrize("access_mode", ["readwrite", "read"])
def test_a_request_renews_a_head_that_it_never_looked_up(server, client, engine, access_mode):
    engine(server.url("local"), ttl=1000).store(KEYS)
    user = engine(server.url("local"), ttl=1000, access_mode=access_mode)
    request = user.request()
    request._offload_key_positions.update({KEYS[0]: 16, KEYS[1]: 32})  # as the scheduler notes them
    user.manager.on_request_finished(request)
    if access_mode == "read":
        assert user.tier._cache.renewer is None
        return

    def renewed():
        return [client.info(name).ttl > 2000 for name in user.tier._names(KEYS)]

    wait_until(lambda: renewed() == [True, True, False, False], "the head is renewed")
    assert len(user.load(KEYS)) == 4
    wait_until(lambda: all(renewed()), "a lookup has renewed the rest")
