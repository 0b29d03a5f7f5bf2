"""The rows, by topic. To add one, append a Row to a module's ROWS."""

from rows import (
    cache,
    cluster,
    costs,
    disk,
    faults,
    idle,
    line_rate,
    load,
    local,
    peers,
    python,
    rdma,
    resp,
    scale,
    serial,
    storage,
    tail,
    upkeep,
)

TOPICS = {
    "rdma": rdma.ROWS,
    "peers": peers.ROWS,
    "model": line_rate.ROWS,
    "local": local.ROWS,
    "tail": tail.ROWS,
    "serial": serial.ROWS,
    "load": load.ROWS,
    "disk": disk.ROWS,
    "storage": storage.ROWS,
    "upkeep": upkeep.ROWS,
    "cluster": faults.ROWS + cluster.ROWS,
    "cache": cache.ROWS,
    "resp": resp.ROWS,
    "python": python.ROWS,
    "idle": idle.ROWS,
    "costs": costs.ROWS,
    "scale": scale.ROWS,
}
ALL_ROWS = [row for rows in TOPICS.values() for row in rows]
