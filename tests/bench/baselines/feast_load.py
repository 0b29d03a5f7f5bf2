"""Fills a Feast online store. Then, for each count on its input, times that many requests.

feast_load.py rdmakv|redis ADDRESS FOLDER ENTITIES
"""

import importlib
import random
import sys
import time
from datetime import datetime, timezone
from statistics import median
from typing import Any

feast, numpy, pandas = map(importlib.import_module, ("feast", "numpy", "pandas"))
ENTITIES_ASKED = 500
NAMES = [f"feature_{number}" for number in range(90)]


def make_store(side: str, address: str, folder: str, table: Any) -> Any:
    online_store = {
        "rdmakv": {"type": "rdmakv.feast.RdmakvOnlineStore", "url": address},
        "redis": {"type": "redis", "connection_string": address},
    }[side]
    config = feast.RepoConfig(
        project="bench",
        provider="local",
        registry={"path": f"{folder}/registry.db", "cache_ttl_seconds": 0},  # read it once
        online_store=online_store,
        entity_key_serialization_version=3,
        repo_path=folder,
    )
    frame = pandas.DataFrame(table, columns=NAMES)
    frame = frame.assign(user=range(len(table)), at=datetime.now(timezone.utc))
    frame.to_parquet(f"{folder}/users.parquet")
    user = feast.Entity(name="user", value_type=feast.ValueType.INT64)
    view = feast.FeatureView(
        name="users",
        entities=[user],
        schema=[feast.Field(name=name, dtype=feast.types.Float64) for name in NAMES],
        source=feast.FileSource(path=f"{folder}/users.parquet", timestamp_field="at"),
    )
    store = feast.FeatureStore(config=config)
    store.apply([user, view])
    store.write_to_online_store("users", frame)
    return store


def request_seconds(store: Any, table: Any) -> float:
    users = random.sample(range(len(table)), ENTITIES_ASKED)
    features, rows = [f"users:{name}" for name in NAMES], [{"user": user} for user in users]
    began = time.perf_counter()
    response = store.get_online_features(features, rows)
    took = time.perf_counter() - began
    got = response.to_dict()
    assert numpy.array_equal([got[name] for name in NAMES], table[users].T)
    return took


def main(side: str, address: str, folder: str, entities: str) -> None:
    random.seed(1)
    table = numpy.random.default_rng(1).random((int(entities), len(NAMES)))
    store = make_store(side, address, folder, table)
    for line in sys.stdin:
        times = [request_seconds(store, table) for _ in range(int(line))]
        print("ms", 1e3 * median(times), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
