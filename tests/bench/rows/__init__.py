"""The rows, by topic. To add one, append a Row to a module's ROWS."""

from rows import cache, disk, idle, local, rdma, resp

TOPICS = {
    "rdma": rdma.ROWS,
    "local": local.ROWS,
    "idle": idle.ROWS,
    "disk": disk.ROWS,
    "cache": cache.ROWS,
    "resp": resp.ROWS,
}
