"""A server's namespaces, through kvctl."""

import json
from typing import Any

from .process import kvctl


def within(url: str, name: str) -> str:
    return f"{url}?namespace={name}"


def change(url: str, *words: object, status: int = 0) -> str:
    """Runs `kvctl namespace`, and gives its standard error."""
    done = kvctl(url, "--timeout", "60s", "namespace", *words)
    assert done.returncode == status, done.stderr
    return done.stderr.decode()


def create(url: str, **sizes: str) -> None:
    for name, size in sizes.items():
        change(url, "create", name, "--memory", size)


def listing(url: str) -> dict[str, dict[str, Any]]:
    done = kvctl(url, "--timeout", "60s", "namespace", "list", "--json")
    assert done.returncode == 0, done.stderr
    return {row["name"]: row for row in map(json.loads, done.stdout.splitlines())}
