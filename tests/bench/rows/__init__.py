"""The rows, by topic. To add one, append a Row to a module's ROWS."""

from rows import (
    cache,
    cluster,
    costs,
    disk,
    idle,
    load,
    local,
    peers,
    python,
    rdma,
    resp,
    scale,
    serial,
    tail,
)

TOPICS = {
    "rdma": rdma.ROWS,
    "peers": peers.ROWS,
    "local": local.ROWS,
    "tail": tail.ROWS,
    "serial": serial.ROWS,
    "load": load.ROWS,
    "disk": disk.ROWS,
    "cluster": cluster.ROWS,
    "cache": cache.ROWS,
    "resp": resp.ROWS,
    "python": python.ROWS,
    "idle": idle.ROWS,
    "costs": costs.ROWS,
    "scale": scale.ROWS,
}
ALL_ROWS = [row for rows in TOPICS.values() for row in rows]
