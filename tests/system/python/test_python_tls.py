"""tls:// from Python."""

import asyncio
import os
import pickle

import pytest
import rdmakv

from harness import PATIENCE_S


def test_tls_options_serve_both_clients_a_copy_and_a_child(serve, authority, connect):
    server = serve(**authority.issue("server", "DNS:kv.test").options, tls_ca_file=authority.cert)
    url = server.url("tls")
    trust = {"tls_ca_file": authority.cert, "tls_server_name": "kv.test"}
    options = {**trust, **authority.issue("client").options}
    client = connect(url, **options)
    client.put("k", bytes(300_000))
    with pickle.loads(pickle.dumps(client)) as copy:
        assert copy.get("k") == bytes(300_000)

    if (child := os.fork()) == 0:
        try:
            client.put("child", b"was here")
            client.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert client.get("child") == b"was here"

    async def read():
        async with rdmakv.AsyncClient(url, timeout=PATIENCE_S, **options) as awaited:
            return await asyncio.gather(*(awaited.get("k") for _ in range(50)))

    assert asyncio.run(read()) == [bytes(300_000)] * 50
    with pytest.raises(rdmakv.DeniedError, match="only clients with a TLS certificate"):
        connect(url, **trust)
    with pytest.raises(rdmakv.Error, match="would not be encrypted"):
        connect(server.url("rkv"), **trust)


def test_tls_variables_do_not_concern_a_clear_client(serve, authority, connect, monkeypatch):
    url = serve().url("tcp")
    connect(url).create_namespace("first", 1 << 20)
    monkeypatch.setenv("RDMAKV_TLS_CA_FILE", str(authority.cert))
    assert connect(f"{url}?namespace=first").create_namespace("second", 1 << 20)


def test_tls_files_are_found_after_a_change_of_directory(serve, authority, connect, monkeypatch):
    url = serve(**authority.issue("server").options).url("tls")
    monkeypatch.chdir(authority.cert.parent)
    client = connect(url, tls_ca_file=authority.cert.name)
    monkeypatch.chdir("/")
    with pickle.loads(pickle.dumps(client)) as copy:
        assert copy.get("k") is None
