"""Real servers and clients, for black-box tests and torture campaigns."""

from .client import Client, Flag, Kind, RkvError, Status, eventually, failure
from .cluster import Cluster, Member, entry_of
from .etcd import Etcd
from .guests import Guests
from .network import Namespaces, Network
from .ports import free_port, free_ports
from .process import PATIENCE_S, Process, kvctl, program, run, wait_until
from .server import Server, rdma_address
from .tls import Authority

__all__ = [
    "PATIENCE_S",
    "Authority",
    "Client",
    "Cluster",
    "Etcd",
    "Flag",
    "Guests",
    "Kind",
    "Member",
    "Namespaces",
    "Network",
    "Process",
    "RkvError",
    "Server",
    "Status",
    "eventually",
    "failure",
    "free_port",
    "free_ports",
    "kvctl",
    "program",
    "rdma_address",
    "run",
    "entry_of",
    "wait_until",
]
