"""A restart by a service manager keeps the cache in its file descriptor store."""

import os

import pytest

from harness import Server, free_port, wait_until
from harness.takeover import ServiceManager, successor_of


@pytest.fixture
def manager(folder, cleanup):
    made = ServiceManager(folder)
    cleanup.callback(made.close)
    return made


@pytest.fixture
def service(manager, serve, connect):
    """A server with keys, under the manager."""

    def service(**options):
        server = manager.manage(serve(start=False, **options)).start()
        connect(server.url("local")).fill("key", 1000, 100)
        return server

    return service


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_a_restart_keeps_the_cache_and_the_sockets(service, manager, connect, durability):
    server = service(durability=durability, metrics_port=free_port(), resp_port=free_port())
    client, writer = connect(server.url("local")), connect(server.url("tcp"))
    writer.count("count", batches=4, size=100)
    for _ in range(2):
        server.stop()
        with server.raw("tcp", greet=False):  # which waits in the backlog
            server.start()
        assert not manager.catch_up(), "or a crash would leave the memory allocated"
    assert writer.rest() == int(client.get("count"))
    assert client.hits("key", 1000, 100) == 1000
    assert (server.stat("disk_loads"), server.stat("warm_keys")) == (0, 0)


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_a_start_that_fails_leaves_the_cache_for_the_next(service, connect, durability):
    server = service(durability=durability)
    server.stop()
    server.options["cpus"] = 8000
    assert "--cpus has processor 8000" in server.fail_to_start(2)
    server.options["cpus"] = None
    assert "kept the last server's cache, with 1000 keys" in server.start().log
    assert connect(server.url("local")).hits("key", 1000, 100) == 1000


def test_other_settings_cost_only_what_depends_on_them(service):
    server = service()
    server.stop()
    server.options["bind"] = "127.0.0.1,127.0.0.2"
    assert server.start().stat("keys") == 1000
    server.stop()
    server.options["memory"] = "16M"
    assert "not kept across this restart: --memory was 32M and is now 16M" in server.start().log
    assert (server.stat("keys"), server.stat("arena_bytes")) == (0, 16 << 20)


def test_a_directory_that_changed_meanwhile_outdates_the_cache(service, connect, folder):
    server = service(durability="sync")
    server.stop()
    other = Server(folder / "other", durability="sync", data_dir=server.data_dir).start()
    try:
        connect(other.url("local")).fill("key", 1000, 100, seed=1)
    finally:
        other.stop()
    assert "the data directory has changed" in server.start().log
    assert connect(server.url("local")).hits("key", 1000, 100, seed=1) == 1000


def test_an_image_is_used_once(service, manager):
    server = service()
    server.stop()
    copies = {name: os.dup(fd) for name, fd in manager.catch_up().items()}
    server.start().kill()
    manager.catch_up().update(copies)  # as if the crash had come before their removal
    assert "a server has used it" in server.start().log and server.stat("keys") == 0


@pytest.mark.parametrize("which", [min, max])
def test_an_image_that_lacks_a_descriptor_is_not_used(service, manager, which):
    server = service()
    server.stop()
    store = manager.catch_up()
    os.close(store.pop(which(store)))
    assert "not kept across this restart" in server.start().log and server.stat("keys") == 0


def test_a_service_is_not_taken_over_from_outside(service):
    server = service()
    successor = successor_of(server)
    del successor._spawn
    assert "use `systemctl restart`" in successor.fail_to_start()
    wait_until(lambda: "not handing over" in server.log, "the service says so too")
    assert server.stat("keys") == 1000
