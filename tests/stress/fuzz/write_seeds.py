"""write_seeds.py FOLDER: well-formed requests or RDB files, for the fuzzers to start from."""

import struct
import sys
from pathlib import Path

from harness import Flag, wire
from harness.process import ROOT
from harness.wire import frame

PUT = frame(wire.PUT, b"key", b"41", size=2)
GET = frame(wire.GET, b"key", size=1 << 20)
LONG = frame(wire.PUT, b"key", b"long", size=70004, flags=wire.MORE)
ANY_ORDER = 1

STREAMS = {
    "greeting": wire.hello() + frame(wire.PING) + frame(wire.STATS) + frame(wire.BACKUP),
    "plain": PUT + GET + frame(wire.DELETE, b"key") + GET,
    "conditions": frame(wire.PUT, b"key", b"1", size=1, flags=Flag.IF_ABSENT, number=5)
    + frame(wire.PUT, b"key", b"2", size=1, flags=Flag.IF_PRESENT | Flag.KEEP_TTL)
    + frame(wire.GET, b"key", size=1, number=1, flags=Flag.IF_CHANGED, version=1)
    + frame(wire.DELETE, b"key", flags=Flag.IF_VERSION, version=1),
    "counter": PUT + frame(wire.ADD, b"key", number=1) + frame(wire.EXPIRE, b"key", number=9) + GET,
    "pieces": frame(wire.PUT, b"key", b"ab", size=4, flags=wire.MORE)
    + frame(wire.PIECE, data=b"cd")
    + GET,
    "long": LONG + frame(wire.PIECE, data=bytes(70000)) + GET,
    "abort": LONG + frame(wire.PIECE, flags=wire.ABORT) + GET,
    "scan": PUT
    + frame(wire.SCAN, data=struct.pack("<4H", 1, 1, 0, 0) + b"az", flags=ANY_ORDER, number=9)
    + frame(wire.FLUSH),
    "use": PUT + frame(wire.USE, data=struct.pack("<5Q", 3, 2, 1, 77, 78)),
    "resp": b"*3\r\n$4\r\nkeys\r\n$9\r\na*[^b-d]?\r\n$4\r\naxyz\r\n*0\r\n*1\r\n$3\r\n-12\r\n",
    "resp-inline": b"set \"a\\x41\\n\" 'b\\'' 1.5e3\r\n\r\n",
}

RDB_FIXTURES = ROOT / "tests/system/redis/moving_in/rdb"
RDB_FILES = {
    "rdb-payload": b"\x10\x0c\x0c\0\0\0\2\0\x81f\2\7\1\xff\x0a\0" + bytes(8),
    "rdb-template": b"REDIS0015\xf2\1\2\1a\1b\x20\1k\1\1x\xc0\5\xff" + bytes(8),
}

if __name__ == "__main__":
    seeds = STREAMS
    if "rdb_fuzz" in sys.argv[1]:
        seeds = RDB_FILES | {path.name: path.read_bytes() for path in RDB_FIXTURES.glob("*.rdb")}
    for name, stream in seeds.items():
        Path(sys.argv[1], name).write_bytes(stream)
