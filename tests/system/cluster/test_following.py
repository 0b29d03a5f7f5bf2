"""How the library follows an etcd cluster, against stand-ins that can force any order of events."""

import binascii
import contextlib
import socket
import struct
import threading
import time

import pytest

from harness import RkvError, Status, wait_until, wire

MAP, NO_SHARD, FAIL_FAST = 15, 0xFFFF, 8
WRITES = (wire.PUT, wire.FLUSH)
WELCOME = struct.Struct("<IHHQQQQ QQQQIBBBx HBBBBxx IHH")


class StandIn:
    """A member that keeps the rules of the protocol, and notes writes instead of applying them.

    hook(kind, key) sees each request first. It may return a status to refuse it with, or HANG_UP.
    """

    HANG_UP = "hang up"

    def __init__(self, applied):
        self.applied, self.asked, self.dials = applied, [], 0
        self.epoch, self.text, self.shard, self.slots = 0, b"", NO_SHARD, range(0)
        self.hook = lambda kind, key: None
        self.awake = threading.Event()
        self.awake.set()
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.address = f"127.0.0.1:{self._sockets[0].getsockname()[1]}"
        self.url = f"tcp://{self.address}"
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def kill(self):
        for each, thread in zip(self._sockets, self._threads, strict=True):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            self.awake.set()
            thread.join()
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                peer, _ = self._sockets[0].accept()
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.dials += 1
                self._sockets.append(peer)
                self._threads.append(threading.Thread(target=self._serve, args=(peer,)))
                self._threads[-1].start()

    def _serve(self, peer):
        latched = False
        with contextlib.suppress(OSError), peer.makefile("rb") as stream:
            while len(header := stream.read(wire.HEADER.size)) == wire.HEADER.size:
                total, kind, _, _, id, key_bytes, _, epoch, *_ = wire.HEADER.unpack(header)
                key = stream.read(total - wire.HEADER.size)[:key_bytes]
                if kind == wire.PIECE:
                    continue
                self.asked.append(kind)
                self.awake.wait()
                status = self.hook(kind, key) or self._judge(kind, key, epoch, latched)
                if status == self.HANG_UP:
                    break
                if kind in WRITES and not status:
                    self.applied.append((self, key))
                latched = kind != MAP and (latched or (kind in WRITES and bool(status)))
                data = b"refused by a stand-in" if status else self._data(kind)
                fields = (id, 0, self.shard, self.epoch, 0, len(data), 1, 0)
                peer.sendall(wire.HEADER.pack(len(header + data), kind, status, 0, *fields) + data)
            peer.shutdown(socket.SHUT_RDWR)

    def _judge(self, kind, key, epoch, latched):
        if kind in WRITES and latched:
            return Status.UNAVAILABLE
        foreign = key and binascii.crc_hqx(key, 0) % 16384 not in self.slots
        return Status.WRONG_SHARD if foreign or epoch not in (0, self.epoch) else Status.OK

    def _data(self, kind):
        if kind == wire.HELLO:
            greeting = (wire.MAGIC, wire.VERSION, WELCOME.size, 0, 1, 0, 1 << 29)
            geometry = (1 << 20, 0, 0, 0, 1, 20, 0, 0)
            place = (self.epoch, len(self.text), self.shard)
            return WELCOME.pack(*greeting, *geometry, 0, 0, 0, 0, 1, *place) + self.text
        return {MAP: self.text, wire.GET: self.address.encode()}.get(kind, b"")


def announce(epoch, *groups, to=()):
    """Each group is a primary and its replicas. They share the slots evenly."""
    text = ",".join(" replica ".join(member.address for member in group) for group in groups)
    share = 16384 // len(groups)
    for member in to or [member for group in groups for member in group]:
        shard = next((i for i, group in enumerate(groups) if group[0] is member), NO_SHARD)
        member.epoch, member.text, member.shard = epoch, text.encode(), shard
        member.slots = range(shard * share, (shard + 1) * share)


@pytest.fixture
def applied():
    return []


@pytest.fixture
def members(applied, cleanup):
    members = [StandIn(applied) for _ in range(3)]
    for member in members:
        cleanup.callback(member.kill)
    return members


@pytest.fixture
def pair(members):
    """A primary and its replica."""
    announce(1, members[:2])
    return members[:2]


def keys(count):
    return [b"key%d" % i for i in range(count)]


def status_of(call, *arguments):
    with pytest.raises(RkvError) as caught:
        call(*arguments)
    return caught.value.status


def test_a_spare_or_a_replica_leads_to_the_primary(members, connect):
    primary, replica, _ = members
    announce(1, [primary, replica], to=members)
    for member in members:
        assert connect(member.url).get("key") == primary.address.encode()


def test_a_client_that_came_before_the_cluster_finds_it(members, connect):
    client = connect(members[0].url, timeout_ms=200)
    with pytest.raises(RkvError, match="UNAVAILABLE.*no cluster yet"):
        client.get("key")
    announce(1, members[1:], to=members)
    client.set_timeout(0)
    assert client.get("key") == members[1].address.encode()


def test_refused_writes_are_applied_once_and_in_order(pair, applied, connect):
    refusals = {b"key0", b"key7", b"key1500"}

    def refuse_once(_, key):
        if key in refusals:
            refusals.remove(key)
            return Status.UNAVAILABLE
        return None

    pair[0].hook = refuse_once
    connect(pair[0].url).fill("key", 2000, 10, batch=2000)
    assert not refusals
    assert applied == [(pair[0], key) for key in keys(2000)]


@pytest.mark.parametrize("size", [10, 200_000])
def test_writes_keep_their_order_through_a_change_of_primary(pair, applied, connect, size):
    old, new = pair
    old.hook = lambda _, key: announce(2, [new, old]) if key == b"key20" else None
    connect(old.url).fill("key", 60, size, batch=60)
    assert applied == [(old if i < 20 else new, key) for i, key in enumerate(keys(60))]


def test_a_write_whose_reply_is_lost_is_not_sent_to_the_successor(pair, applied, connect):
    old, new = pair

    def fail(kind, _):
        if kind == wire.PUT:
            announce(2, [new], to=[new])
        return StandIn.HANG_UP if new.epoch == 2 else None

    client = connect(old.url)
    old.hook = fail
    assert status_of(client.put, "lost", "") == Status.OUTCOME_UNKNOWN
    client.put("later", "")
    assert applied == [(new, b"later")]


def test_a_silent_primary_is_left_for_its_successor(pair, connect):
    old, new = pair
    client = connect(old.url)
    old.awake.clear()
    client.send("op", 1, 0, b"key", b"", 0, 0, 0, 0, 0)
    wait_until(lambda: MAP in new.asked, "the client asks the replica")
    announce(2, [new], to=[new])
    assert client.receive().value == new.address.encode()


def test_an_idle_client_stakes_no_write_on_a_silent_primary(pair, applied, connect):
    old, new = pair
    client = connect(old.url)
    old.awake.clear()
    announce(2, [new], to=[new])
    time.sleep(1.1)
    client.put("key", "")
    assert applied == [(new, b"key")]


def test_failing_fast_asks_for_a_successor_but_awaits_none(pair, connect):
    old, new = pair
    client = connect(old.url, flags=FAIL_FAST, timeout_ms=3_600_000)
    old.kill()
    assert status_of(client.get, "key") == Status.UNAVAILABLE
    assert new.dials, "it gave up without asking"
    announce(2, [new], to=[new])
    new.hook = lambda kind, _: Status.UNAVAILABLE if kind in WRITES else None
    wait_until(lambda: status_of(client.put, "key", "") and wire.PUT in new.asked, "it follows")
    assert status_of(client.put, "key", "") == Status.UNAVAILABLE
    assert client.get("key") == new.address.encode()


def test_refusals_are_retried_with_pauses_and_end_as_unavailable(pair, applied, connect):
    primary = pair[0]
    primary.hook = lambda kind, _: Status.UNAVAILABLE if kind == wire.PUT else None
    client = connect(primary.url, timeout_ms=1000)
    with pytest.raises(RkvError, match="UNAVAILABLE.*refused by a stand-in"):
        client.put("key", "")
    assert 1 < primary.asked.count(wire.PUT) < 20
    primary.hook = lambda *_: None
    client.put("later", "")
    assert applied == [(primary, b"later")]


@pytest.mark.parametrize("last", [wire.HELLO, wire.GET, MAP], ids=["hello", "get", "map"])
def test_a_member_that_keeps_hanging_up_is_not_dialled_in_a_tight_loop(pair, connect, last):
    primary = pair[0]
    client = connect(primary.url, timeout_ms=1000)
    answers = {wire.GET: Status.UNAVAILABLE, last: StandIn.HANG_UP}
    if last == wire.HELLO:
        answers[wire.GET] = StandIn.HANG_UP
    primary.hook = lambda kind, _: answers.get(kind)
    assert status_of(client.get, "key") in (Status.UNAVAILABLE, Status.TIMEOUT)
    assert 2 < primary.dials < 16


def test_an_older_map_is_never_taken(pair, connect):
    old, new = pair
    announce(2, [new, old], to=[new])
    client = connect(new.url, timeout_ms=500)
    new.hook = lambda kind, _: Status.UNAVAILABLE if kind == wire.GET else None
    assert status_of(client.get, "key") == Status.UNAVAILABLE
    assert old.asked and wire.GET not in old.asked


def test_a_flush_goes_on_by_the_new_map_and_spares_the_shards_that_have_flushed(
    members, applied, connect
):
    first, old, new = members
    announce(1, [first], [old, new])
    client = connect(first.url)

    def step_down(kind, _):
        if kind == wire.FLUSH:
            wait_until(lambda: applied, "the first shard has flushed")
            announce(2, [first], [new, old])

    old.hook = step_down
    client.flush()
    assert applied == [(first, b""), (new, b"")]


def test_a_malformed_map_is_an_error(pair, connect):
    primary = pair[0]
    client = connect(primary.url, timeout_ms=500)
    primary.text, primary.slots = b"a:1 slots 0-99999", range(0)
    with pytest.raises(RkvError, match="map of shards is malformed"):
        client.get("key")
