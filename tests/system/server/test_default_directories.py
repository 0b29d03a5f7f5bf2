"""Where the data and the backups go when no setting says."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import program, run
from harness.ports import free_ports


@pytest.fixture
def at_home(serve, folder):
    """Like serve(), for a durable server with the default data directory."""
    prefix = ["env", f"XDG_DATA_HOME={folder}/share"]
    return lambda **options: serve(
        prefix=prefix, durability="sync", **{"data_dir": None, **options}
    )


def kvctl(server, *words):
    return run(program("kvctl"), "-s", server.url("local"), *words).stdout.strip()


def test_a_changed_port_does_not_pass_for_an_empty_store(at_home, folder):
    old_port, new_port = free_ports(2)
    old, new = (folder / f"share/rdmakv/{port}" for port in (old_port, new_port))
    server = at_home(port=old_port)
    kvctl(server, "put", "key", "kept")
    server.stop()

    log = at_home(port=new_port, start=False).fail_to_start(2)
    assert f"give --data-dir {old};" in log and f"give --data-dir {new}\n" in log
    assert not new.exists()
    moved = at_home(port=new_port, data_dir=old)
    assert kvctl(moved, "get", "key") == "kept"
    moved.stop()

    at_home(port=new_port, data_dir=new).stop()
    assert at_home(port=new_port).stat("disk_keys") == 0
    assert kvctl(server.start(), "get", "key") == "kept"


def test_servers_that_start_together_get_a_directory_each(at_home, folder):
    ports = free_ports(4)
    servers = [at_home(port=port, start=False) for port in ports]
    with ThreadPoolExecutor(len(servers)) as pool:
        list(pool.map(lambda server: server.start(), servers))
    assert {int(path.name) for path in (folder / "share/rdmakv").iterdir()} == set(ports)


def test_a_shard_is_held_back_only_by_a_directory_with_its_slots(at_home, folder):
    at_home().stop()
    first, second, changed = free_ports(3)
    for port in (first, second):
        at_home(port=port, shards=f"127.0.0.1:{first},127.0.0.1:{second}").stop()
    moved = at_home(port=changed, shards=f"127.0.0.1:{first},127.0.0.1:{changed}", start=False)
    assert f"give --data-dir {folder}/share/rdmakv/{second};" in moved.fail_to_start(2)


@pytest.mark.parametrize("ending", ["", "/", "/."])
def test_a_backup_outlives_its_data_directory(serve, folder, ending):
    server = serve(durability="sync", data_dir=f"{folder}/kv{ending}")
    kvctl(server, "put", "key", "kept")
    backup = Path(kvctl(server, "backup"))
    server.stop()
    shutil.rmtree(folder / "kv")
    assert backup.parent == folder / "kv-backups"
    assert kvctl(serve(durability="sync", data_dir=backup), "get", "key") == "kept"


@pytest.mark.parametrize("under_systemd", [False, True])
def test_backups_go_home_where_only_the_data_directory_is_writable(serve, folder, under_systemd):
    """As with a unit's ReadWritePaths, or a disk that is mounted for the data."""
    (folder / "mnt/kv").mkdir(parents=True)
    mounts = 'mount --bind "$0/kv" "$0/kv"; mount --rbind "$0" "$0"; mount -o remount,bind,ro "$0"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-ec", f'{mounts}; exec "$@"']
    prefix += [f"{folder}/mnt", "env", f"XDG_DATA_HOME={folder}/share"]
    prefix += [f"STATE_DIRECTORY={folder}/state" if under_systemd else "STATE_DIRECTORY="]
    server = serve(prefix=prefix, durability="sync", data_dir=folder / "mnt/kv")
    backup = Path(kvctl(server, "backup"))
    home = "state/backups" if under_systemd else f"share/rdmakv/{server.port}-backups"
    assert backup.parent == folder / home and (backup / "FORMAT").exists()
