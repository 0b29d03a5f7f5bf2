"""A server with a --data-dir for each drive."""

import pytest

from harness import Server, kvctl, program, run

MIB = 1 << 20
RUNS = [("short", 2000, 100), ("middling", 1500, 8000), ("long", 60, 300_000)]


def use(server, *drives):
    server.options["data_dir"] = None
    flags = [word for drive in drives for word in ("--data-dir", str(drive))]
    server.command = lambda: Server.command(server) + flags
    return server


def fill(client, tag=""):
    for prefix, count, size in RUNS:
        client.fill(tag + prefix, count, size, batch=min(count, 2 * MIB // size))


def require_whole(client, tag=""):
    for prefix, count, size in RUNS:
        assert client.hits(tag + prefix, count, size, batch=min(count, MIB // size)) == count


def segment_bytes(drive):
    return sum(512 * path.stat().st_blocks for path in drive.glob("segments/*"))


@pytest.fixture
def server(serve):
    return serve(start=False, durability="sync", memory="8M", log_size="4M")


@pytest.fixture
def drives(folder):
    return [folder / name for name in ("first", "second", "third")]


def test_values_are_spread_over_the_drives_and_survive_a_kill(server, connect, drives):
    client = connect(use(server, *drives).start().url("local"))
    assert server.stat("disk_drives") == 3
    fill(client)
    server.kill()
    assert all(segment_bytes(drive) > 2 * MIB for drive in drives)
    server.start()
    require_whole(client)
    server.stop()
    run(program("kvserver"), "--check", *(w for drive in drives for w in ("--data-dir", drive)))


def test_a_drive_can_be_added(server, connect, drives):
    client = connect(use(server, drives[0]).start().url("local"))
    fill(client)
    server.stop()
    use(server, *drives[:2]).start()
    assert server.stat("disk_drives") == 2
    require_whole(client)
    fill(client, "later-")
    server.kill()
    assert segment_bytes(drives[1]) > 2 * MIB
    server.start()
    require_whole(client)
    require_whole(client, "later-")


@pytest.mark.parametrize("given", [[0], [1], [1, 0], [0, 2]], ids=str)
def test_a_drive_that_is_left_out_or_out_of_place_is_refused(server, connect, drives, given):
    client = connect(use(server, *drives[:2]).start().url("local"))
    fill(client)
    server.stop()
    use(server, *(drives[place] for place in given))
    with pytest.raises(AssertionError, match="the server ended with [12]:"):
        server.start()
    use(server, *drives[:2]).start()
    require_whole(client)


def test_a_backup_of_several_drives_is_one_directory(server, serve, connect, drives, folder):
    server.options["backup_dir"] = folder / "copies"
    fill(connect(use(server, *drives).start().url("local")))
    assert server.stat("disk_drives") == 3
    done = kvctl(server.url("local"), "backup")
    assert done.returncode == 0, done.stderr
    copy = serve(durability="sync", data_dir=done.stdout.decode().strip())
    require_whole(connect(copy.url("local")))


def test_each_source_of_settings_gives_all_the_drives_or_none(folder):
    def printed(*flags):
        done = run(program("kvserver"), "--print-config", "--config", file, *flags, check=False)
        lines = done.stdout.splitlines()
        return [line.split(" = ")[1] for line in lines if line.startswith("data-dir")], done.stderr

    file = folder / "kvserver.conf"
    file.write_text('data-dir = /mnt/a,b\nmemory = 8M\ndata_dir = "/mnt/c d"\n')
    assert printed()[0] == ["/mnt/a,b", "/mnt/c d"]
    assert printed("--data-dir", "/x")[0] == ["/x"]
    many = [f"--data-dir=/mnt/{number}" for number in range(17)]
    assert printed(*many[:16])[0] == [f"/mnt/{number}" for number in range(16)]
    assert "data-dir may be given 16 times" in printed(*many)[1]
