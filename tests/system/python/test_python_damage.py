"""Scans, dumps and backups of a mock server that has damaged values."""

import asyncio
import socket
import struct
import threading

import pytest
import rdmakv

from harness import kvctl, wire

VALUES = {b"a": b"1", b"b\x1b": None, b"c": None, b"d": b"4"}  # None is damaged


class DamagedServer:
    def __init__(self, listener):
        self.url = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        self.stats = b"backup_path /backup\nbackup_state done\n"
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener):
        while True:
            try:
                connection = wire.RawConnection.accepted(listener)
            except OSError:
                return
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection):
        welcome = struct.pack("<IHH24xQ", wire.MAGIC, wire.VERSION, 96, 1 << 20)
        welcome += struct.pack("<Q24xIB3x16x", 1 << 20, 1, 20)
        page = bytes(2)
        for key, value in VALUES.items():
            page += struct.pack("<QQIH?x", 1, 0, 1, len(key), bool(value)) + key + (value or b"")
        replies = {wire.HELLO: welcome, wire.SCAN: page, wire.GET: b"bad checksum"}
        replies |= {wire.BACKUP: b"/backup", wire.STATS: self.stats}
        with connection:
            while asked := connection.receive():
                data = replies.get(asked.type, b"")
                status = rdmakv.CorruptError.status if asked.type == wire.GET else 0
                reply = wire.frame(
                    asked.type, b"", data, id=asked.id, status=status, size=len(data)
                )
                connection.socket.sendall(reply)


@pytest.fixture
def damaged():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield DamagedServer(listener)
        listener.shutdown(socket.SHUT_RDWR)


def test_a_scan_names_each_damaged_key_and_goes_on(damaged, connect):
    scan = connect(damaged.url).scan()
    assert next(scan) == (b"a", b"1")
    for key in (b"b\x1b", b"c"):
        with pytest.raises(rdmakv.CorruptError, match="bad checksum") as failure:
            next(scan)
        assert failure.value.key == key
    assert list(scan) == [(b"d", b"4")]


def test_an_async_scan_names_each_damaged_key_and_goes_on(damaged):
    async def walk():
        async with rdmakv.AsyncClient(damaged.url) as client:
            scan = client.scan()
            assert await anext(scan) == (b"a", b"1")
            for key in (b"b\x1b", b"c"):
                with pytest.raises(rdmakv.CorruptError, match="bad checksum") as failure:
                    await anext(scan)
                assert failure.value.key == key
            assert [item async for item in scan] == [(b"d", b"4")]

    asyncio.run(walk())


def test_kvctl_leaves_out_damaged_keys_and_its_dump_loads(damaged, server, folder):
    commands = [["dump", folder / "dump"], ["dump"], ["scan"]]
    results = [kvctl(damaged.url, *words) for words in commands]
    to_file, to_output, scanned = results
    for done in results:
        assert done.returncode == 2
        assert done.stderr.decode().splitlines() == [
            r'kvctl: damaged value, left out: "b\x1b"',
            "kvctl: damaged value, left out: c",
            "kvctl: 2 keys were left out, since their values are damaged on the server",
        ]
    assert (to_file.stdout, scanned.stdout) == (b"dumped 2\n", b"a 1\nd 4\n")
    assert to_output.stdout == (folder / "dump").read_bytes()
    loaded = kvctl(server.url("local"), "load", folder / "dump")
    assert (loaded.returncode, loaded.stdout) == (0, b"loaded 2\n")


@pytest.mark.parametrize("count", [None, 0, 3])
def test_kvctl_backup_prints_its_path_and_fails_if_values_were_damaged(damaged, count):
    if count is not None:
        damaged.stats += b"backup_damaged_keys %d\n" % count
    done = kvctl(damaged.url, "backup")
    assert (done.returncode, done.stdout) == (2 if count else 0, b"/backup\n")
    assert (b"3 values were already damaged" in done.stderr) == bool(count)
