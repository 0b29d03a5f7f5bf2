"""What the Redis port counts, and how it quotes its clients."""

from concurrent.futures import ThreadPoolExecutor


def reads(server, client):
    stats = server.stats()
    names = ("keyspace_hits", "keyspace_misses")
    assert [client.info(name) for name in names] == [stats[name] for name in names]
    return [int(stats[name]) for name in names]


def test_each_key_that_is_read_counts_in_the_servers_figures(serve_resp, talk, connect):
    server = serve_resp()
    client = talk(server)
    client.pipeline([("set", "k", 1), ("set", "long", bytes(100_000)), ("incr", "k"), ("del", "x")])
    assert reads(server, client) == [0, 0]
    for words in ("get", "strlen", "exists", "ttl", "type", "getex", "getrange 0 1"):
        name, *rest = words.split()
        client.pipeline([(name, key, *rest) for key in ("k", "long", "absent")])
    assert reads(server, client) == [14, 7]
    client.transaction(("mget", "k", "k", "absent"), ("set", "k", 2, "get"))
    assert connect(server.url("tcp")).get("absent") is None
    assert reads(server, client) == [17, 9]


def test_a_transaction_that_starts_again_counts_its_reads_once(serve_resp, talk):
    server = serve_resp(durability="sync", log_size="4M")
    clients = [talk(server) for _ in range(4)]
    clients[0]("set", "k", 0)

    def race(client):
        for _ in range(50):
            client.transaction(("get", "k"), ("incr", "k"))

    with ThreadPoolExecutor() as pool:
        list(pool.map(race, clients))
    assert reads(server, clients[0]) == [200, 0]


def test_an_error_quotes_a_client_as_text(serve_resp, talk):
    client, word = talk(serve_resp()), "é\x1b[2J\u009b\r\n".encode() + b"\xff"
    for words in (
        (word,),
        ("nosuch", word),
        ("client", word),
        ("client", "setinfo", word, "x"),
        ("hello", 2, word),
        ("expire", "k", 1, word),
    ):
        text = client(*words).text.encode("latin-1").decode()
        assert r"é\x1b[2J\xc2\x9b  \xff" in text.lower().replace("[2j", "[2J"), words


def test_a_name_cannot_forge_a_field_of_the_list_of_clients(serve_resp, talk):
    client = talk(serve_resp())
    for name in ("a b=c", "a\nid=7", "\u009b", "\x1b"):
        for label in (("setname",), ("setinfo", "lib-name"), ("setinfo", "lib-ver")):
            assert "cannot contain" in client("client", *label, name).text
    assert client("client", "list").endswith(b" lib-name= lib-ver=\n")
