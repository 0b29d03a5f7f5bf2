"""Real servers and clients, for black-box tests and torture campaigns."""

from .client import Client, Flag, Kind, RkvError, Status
from .process import PATIENCE_S, Process, kvctl, program, run, wait_until
from .server import Server, free_port, rdma_address

__all__ = [
    "PATIENCE_S",
    "Client",
    "Flag",
    "Kind",
    "Process",
    "RkvError",
    "Server",
    "Status",
    "free_port",
    "kvctl",
    "program",
    "rdma_address",
    "run",
    "wait_until",
]
