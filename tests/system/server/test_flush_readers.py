"""Where no client can read by RDMA, a flush replies before its keys have left the arena."""

from harness import wait_until

KEYS = 300_000
LONG_KEYS, LONG_BYTES = 16, 70_000
TRIES = 10


def test_no_local_reader_sees_a_flushed_key_while_it_is_swept(serve, connect):
    server = serve(memory="128M", when_full="refuse")
    writer, reader = connect(server.url("local")), connect(server.url("local"))

    def hits():
        """One at a time, in batches, and in chunks."""
        return (
            reader.hits("key", 16, 8, batch=1),
            reader.hits("key", 64, 8),
            reader.hits("long", LONG_KEYS, LONG_BYTES),
        )

    # A try counts only if the sweep outlasts the reads, which a busy machine may not allow.
    for _ in range(TRIES):
        writer.fill("key", KEYS, 8, batch=1024)
        writer.fill("long", LONG_KEYS, LONG_BYTES)
        assert hits() == (16, 64, LONG_KEYS)
        one_sided = reader.stats().one_sided
        writer.flush()
        assert hits() == (0, 0, 0)
        if server.stat("sweeping"):
            break
    else:
        raise AssertionError("no sweep outlasted the reads")
    assert reader.stats().one_sided == one_sided

    writer.put("new", "value")
    assert reader.get("new") == b"value"
    wait_until(lambda: not server.stat("sweeping"), "the sweep has ended")
    one_sided = reader.stats().one_sided
    assert (hits(), reader.get("new")) == ((0, 0, 0), b"value")
    assert reader.stats().one_sided == one_sided + 16 + 64 + LONG_KEYS + 1
