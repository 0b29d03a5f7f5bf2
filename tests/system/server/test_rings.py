"""A local client's rings, written by hand as the library never would."""

import array
import mmap
import os
import random
import struct
import time

import pytest

from harness import Status, wait_until, wire

RING, CONTROL = 256 << 10, 4096
WRITTEN, WISHES, SERVERS = 0, 256, 384


def hello(proof=b""):
    return wire.hello(proof=proof, features=1)


class Rings:
    """For short talks, which never reach a ring's end."""

    def __init__(self, server, secret=b"", after_hello=b""):
        self.raw = server.raw(greet=False)
        self.socket = self.raw.socket
        proof = wire.prove(secret, "local", self.raw.ask(hello()).key) if secret else b""
        self.socket.sendall(hello(proof) + after_hello)
        _, ((_, _, passed),), _, _ = self.socket.recvmsg(1, 4096)
        descriptors = array.array("i", passed)
        assert len(descriptors) == 3
        self.memory = mmap.mmap(descriptors[-1], CONTROL + 2 * RING)
        for descriptor in descriptors:
            os.close(descriptor)
        self.written = self.taken = 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.memory.close()
        self.socket.close()

    def show(self, written):
        memoryview(self.memory).cast("I")[WRITTEN] = written

    def send(self, frame, ring=True):
        entry = struct.pack("<Q", len(frame)) + frame + bytes(-len(frame) % 8)
        self.memory[CONTROL + self.written : CONTROL + self.written + len(entry)] = entry
        self.written += len(entry)
        self.show(self.written)
        if ring:
            self.socket.sendall(b"\0")

    def servers(self, offset):
        return memoryview(self.memory).cast("I")[(SERVERS + offset) // 4]

    def receive(self):
        """A reply's type and status."""
        wait_until(lambda: self.servers(WRITTEN) > self.taken, "a reply comes")
        length, _, *said = struct.unpack_from("<QIBB", self.memory, CONTROL + RING + self.taken)
        self.taken += 8 + length + -length % 8
        return tuple(said)


def put(key):
    return wire.frame(wire.PUT, key, b"value", size=5)


def ring_files(server):
    with open(f"/proc/{server.pid}/maps") as maps:
        return maps.read().count("rdmakv-rings")


def test_the_library_uses_rings_and_they_end_with_it(serve, connect):
    server = serve()
    client = connect(server.url("local"))
    client.put("key", "value")
    assert ring_files(server) == 1
    client.kill()
    wait_until(lambda: ring_files(server) == 0, "the rings are gone")


def test_an_awake_server_needs_no_bell_and_a_sleepy_one_asks_for_it(serve):
    with Rings(serve(poll_us=1_000_000)) as rings:
        unrung = 0
        for _ in range(20):
            rings.send(put(b"key"), ring=False)
            time.sleep(0.001)
            if rings.servers(WISHES):
                rings.socket.sendall(b"\0")
            else:
                unrung += 1
            assert rings.receive() == (wire.PUT, Status.OK)
        assert unrung > 0
        wait_until(lambda: rings.servers(WISHES), "the server asks to be woken")


def test_frames_on_the_socket_after_the_hello_are_only_bells(serve, connect):
    server = serve()
    with Rings(server, after_hello=put(b"stray")) as rings:
        rings.send(put(b"key"))
        assert rings.receive() == (wire.PUT, Status.OK)
    client = connect(server.url("tcp"))
    assert (client.get("key"), client.get("stray")) == (b"value", None)


def test_a_read_only_client_cannot_write_through_its_rings(serve, folder):
    secrets = {"secret_file": b"w" * 32, "read_only_secret_file": b"r" * 32}
    for name, secret in secrets.items():
        (folder / name).write_bytes(secret)
        (folder / name).chmod(0o600)
    server = serve(**{name: folder / name for name in secrets})
    for secret, status in ((b"r" * 32, Status.DENIED), (b"w" * 32, Status.OK)):
        with Rings(server, secret) as rings:
            rings.send(wire.frame(wire.GET, b"key"))
            assert rings.receive() == (wire.GET, Status.NOT_FOUND)
            rings.send(put(b"key"))
            assert rings.receive() == (wire.PUT, status)


@pytest.mark.parametrize("io_uring", ["auto", "off"])
def test_garbage_in_the_rings_ends_that_connection_alone(serve, connect, io_uring):
    server = serve(threads=1, io_uring=io_uring)
    witness = connect(server.url("local"))
    witness.fill("kept", 100, 1000)
    chance = random.Random(1)
    for number in range(20):
        with Rings(server) as rings:
            rings.send(put(b"key"))
            assert rings.receive() == (wire.PUT, Status.OK)
            if number % 2:
                rings.memory[CONTROL:] = chance.randbytes(2 * RING)
                rings.memory[4:CONTROL] = chance.randbytes(CONTROL - 4)
            rings.show(rings.written + chance.choice([1, 8, 4096, RING + 8, 1 << 31, -8]))
            rings.socket.send(bytes(chance.choice([1, 1000])))
            wait_until(lambda: ring_files(server) == 1, "the server hangs up")
        witness.put("turn", str(number))
    assert server.stat("protocol_errors") == 20
    assert witness.hits("kept", 100, 1000) == 100
    assert witness.stats().reconnects == 0


def test_a_client_that_never_takes_its_replies_is_dropped_in_time(serve, connect):
    server = serve(threads=1, stall_timeout_ms=1000)
    client = connect(server.url("local"))
    client.fill("big", 1, 60000)
    with Rings(server) as deaf:
        for _ in range(10):
            deaf.send(wire.frame(wire.GET, b"big0", size=1 << 20))
        client.fill("other", 100, 1000)
        wait_until(lambda: server.stat("stalled_transfers") == 1, "the deaf client is dropped")
        wait_until(lambda: ring_files(server) == 1, "its rings are gone")
