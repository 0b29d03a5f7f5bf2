"""A client follows its server's name to a new address."""

import os

import pytest

from harness import RkvError, Status, eventually, free_port, wait_until


class Names:
    """An /etc of its own, with no DNS, for the commands that `prefix` runs."""

    def __init__(self, folder):
        self.etc = folder / "etc"
        self.etc.mkdir()
        (self.etc / "nsswitch.conf").write_text("hosts: files\n")
        as_root = ["--map-root-user"] if os.geteuid() else []
        mount = f'mount --bind {self.etc} /etc; exec "$@"'
        self.prefix = ["unshare", *as_root, "--mount", "sh", "-ec", mount, "-"]

    def set(self, **addresses):
        lines = "".join(f"{address} {name}\n" for name, address in addresses.items())
        (self.etc / "next").write_text(lines)
        (self.etc / "next").rename(self.etc / "hosts")

    def hang(self):
        """Whoever opens a pipe waits for its writer."""
        os.mkfifo(self.etc / "next")
        (self.etc / "next").rename(self.etc / "hosts")


@pytest.fixture
def names(folder):
    return Names(folder)


def move(server, address):
    server.stop()
    server.options["bind"] = server.host = address
    server.start()


@pytest.mark.parametrize("scheme", ["rkv", "tcp"])
def test_a_client_reconnects_to_where_the_name_has_moved(serve, connect, names, scheme):
    server = serve()
    names.set(store="127.0.0.1")
    client = connect(server.url(scheme, "store"), prefix=names.prefix)
    names.set(store="127.0.0.2")
    move(server, "127.0.0.2")
    assert client.get("key") is None


def test_a_dial_that_gets_no_answer_follows_the_name(serve, connect, names):
    old = serve()
    names.set(store="127.0.0.1")
    client = connect(old.url("tcp", "store"), prefix=names.prefix)
    move(old, "127.0.0.1")
    old.freeze()
    client.send("ping")
    waiting = f":{old.port:04X} 01 "
    with open("/proc/net/tcp") as table:
        wait_until(lambda: table.seek(0) or waiting in table.read(), "it has dialled")
    serve(bind="127.0.0.2", port=old.port)
    names.set(store="127.0.0.2")
    assert client.receive().status == Status.OK


def test_every_shards_name_is_looked_up_again(serve, connect, names):
    ports = {"first": free_port(), "second": free_port()}
    shards = ",".join(f"{name}:{port}" for name, port in ports.items())
    names.set(first="127.0.0.1", second="127.0.0.1")
    servers = [
        serve(prefix=names.prefix, port=port, shards=shards, shard_self=f"{name}:{port}")
        for name, port in ports.items()
    ]
    client = connect(servers[0].url("tcp", "first"), prefix=names.prefix)
    client.fill("key", 20, 10)
    names.set(first="127.0.0.1", second="127.0.0.2")
    move(servers[1], "127.0.0.2")
    eventually(client.fill, "key", 20, 10)
    assert servers[1].stat("keys") > 0


@pytest.mark.parametrize("trouble", [Names.hang, Names.set], ids=["hangs", "fails"])
def test_a_resolver_in_trouble_costs_neither_the_old_address_nor_the_deadline(
    serve, connect, names, trouble
):
    server = serve()
    url = server.url("tcp", "store")
    names.set(store="127.0.0.1")
    client = connect(url, prefix=names.prefix)
    trouble(names)
    with pytest.raises(RkvError, match="look up store") as caught:
        connect(url, prefix=names.prefix, timeout_ms=300)
    assert caught.value.status == Status.UNAVAILABLE
    move(server, "127.0.0.1")
    assert client.get("key") is None
