"""The rows, by topic. To add one, append a Row to a module's ROWS."""

from rows import cache, disk, idle, local, python, rdma, resp

TOPICS = {
    "rdma": rdma.ROWS,
    "local": local.ROWS,
    "idle": idle.ROWS,
    "disk": disk.ROWS,
    "cache": cache.ROWS,
    "resp": resp.ROWS,
    "python": python.ROWS,
}
