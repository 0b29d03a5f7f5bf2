"""A value that is too large for the server."""

import re

import pytest

from harness import RkvError, Status


@pytest.mark.parametrize(("memory", "size"), [("4M", 4 << 20), ("32M", (32 << 20) - 1)])
def test_the_refusal_names_the_limit_and_a_setting_that_takes_it(serve, connect, memory, size):
    server = serve(memory=memory)
    with pytest.raises(RkvError) as raised:
        connect(server.url("tcp")).fill("key", 1, size)
    assert raised.value.status == Status.TOO_LARGE
    assert f"at most {server.stat('value_bytes_max')};" in raised.value.message
    [advised] = re.findall(r"--memory (\d+M)", raised.value.message)
    client = connect(serve(memory=advised).url("tcp"))
    client.fill("key", 1, size)
    assert client.hits("key", 1, size) == 1
