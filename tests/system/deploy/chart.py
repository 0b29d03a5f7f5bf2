"""The Helm chart, and values that use all of it."""

import json
from pathlib import Path
from typing import Any

from harness.process import ROOT

CHART = ROOT / "deploy/helm/rdmakv"

Values = dict[str, Any]

REPLICATED: Values = {"shards": 2, "replicas": 2, "etcd": {"urls": ["http://etcd.test:2379"]}}
EVERYTHING: Values = {
    "shards": 1,
    "replicas": 2,
    "etcd": {
        "urls": ["https://a.test:2379", "https://b.test:2379"],
        "user": "kv",
        "passwordSecret": "etcd-password",
        "tlsSecret": "etcd-tls",
    },
    "rdma": {"resource": "rdma/hca_shared_devices_a"},
    "hostNetwork": True,
    "advertise": "$(NODE_NAME).fabric.test",
    "auth": {"existingSecret": "own", "readOnly": True},
    "tls": {"existingSecret": "certificate", "clientCertificates": True, "serverName": "kv.test"},
    "settings": {"disk-budget": "15G", "slowlog-us": 20000000, "log-format": "json"},
    "storage": {"className": "fast"},
    "podAnnotations": {"note": 'a: "b" #c'},
    "nodeSelector": {"fabric": "yes"},
    "tolerations": [{"key": "fabric", "operator": "Exists"}],
    "monitoring": {"dashboard": True},
}
SHAPES: dict[str, Values] = {
    "lone": {},
    "cache": {"shards": 3, "durability": "none", "ports": {"redis": 0}},
    "sharded": {"shards": 3, "rdma": {"resource": "rdma/hca"}},
    "replicated": REPLICATED,
    "everything": EVERYTHING,
}


def flags_for(values: Values, folder: Path) -> list[object]:
    (folder / "values.json").write_text(json.dumps(values))
    return ["--set", "image.repository=registry.test/rdmakv", "-f", folder / "values.json"]
