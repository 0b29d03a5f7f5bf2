"""The chart against a real API server and its controllers. There is no node, so no pod runs."""

import base64
import contextlib
import json
import os
import subprocess

import pytest
from chart import CHART, REPLICATED, SHAPES, flags_for

from harness import free_port, run, wait_until

pytestmark = pytest.mark.kubernetes


@pytest.fixture
def control_plane(folder, cleanup, make_etcd, authority, monkeypatch):
    """On loopback. kubectl and helm reach it, and nothing else, by $KUBECONFIG."""

    def start(*command):
        log = cleanup.enter_context((folder / f"{command[0]}.log").open("w"))
        process = cleanup.enter_context(subprocess.Popen(map(str, command), stdout=log, stderr=log))
        cleanup.callback(process.kill)

    etcd, port, token = make_etcd(), free_port(), os.urandom(16).hex()
    server, accounts = authority.issue("server"), authority.issue("accounts", rsa=True)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    place = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(authority.cert)}
    config = {
        "clusters": [{"name": "test", "cluster": place}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    (folder / "kubeconfig").chmod(0o600)
    monkeypatch.setenv("KUBECONFIG", str(folder / "kubeconfig"))
    monkeypatch.setenv("KUBECACHEDIR", str(folder / "cache"))
    start(
        "kube-apiserver",
        f"--etcd-servers={etcd.options['etcd']}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={server.cert}",
        f"--tls-private-key-file={server.key}",
        f"--token-auth-file={folder / 'tokens'}",
        "--service-account-issuer=https://accounts.test",
        f"--service-account-key-file={accounts.key}",
        f"--service-account-signing-key-file={accounts.key}",
        "--service-cluster-ip-range=192.0.2.0/24",
    )
    wait_until(lambda: not kubectl("get", "ns", "default", check=False).returncode, "it answers")
    start(
        "kube-controller-manager",
        f"--kubeconfig={folder / 'kubeconfig'}",
        "--secure-port=0",
        "--leader-elect=false",
        "--controllers=statefulset,job,disruption,serviceaccount",
    )


def kubectl(*words, check=True):
    return run("kubectl", *words, check=check)


def get(space, *words):
    return json.loads(kubectl("-n", space, "get", *words, "-o", "json").stdout)


def await_pods(space, count, selector="app.kubernetes.io/component=server"):
    def pods():
        found = get(space, "pods", "-l", selector)["items"]
        return found if len(found) == count else None

    return wait_until(pods, f"{space} has {count} pods")


def install(space, values, folder, *flags):
    kubectl("create", "namespace", space, check=False)
    # Only a pod that locks memory needs more than the strictest standard allows.
    level = "privileged" if "rdma" in values else "restricted"
    kubectl("label", "--overwrite", "ns", space, f"pod-security.kubernetes.io/enforce={level}")
    helm = ["helm", "upgrade", "--install", "kv", CHART, "-n", space, *flags]
    return [str(word) for word in helm + flags_for(values, folder)]


def test_chart_installs_upgrades_and_guards_its_pods(control_plane, folder):
    for shape, values in SHAPES.items():
        run(*install(shape, values, folder, "--no-hooks"))
        count = values.get("shards", 1) * (1 + values.get("replicas", 0))
        resources = await_pods(shape, count)[0]["spec"]["containers"][0]["resources"]
        if "rdma" in values:
            assert resources["requests"][values["rdma"]["resource"]] == "1"
        claims = get(shape, "pvc")["items"]
        assert len(claims) == (0 if values.get("durability") == "none" else count)

    # The secret is made once.
    secret = get("lone", "secret", "kv-rdmakv")["data"]["secret"]
    run(*install("lone", {"memory": "512Mi"}, folder))
    assert get("lone", "secret", "kv-rdmakv")["data"]["secret"] == secret
    assert len(base64.b64decode(secret)) == 32
    assert get("cache", "secret", "kv-rdmakv")["data"]["secret"] != secret

    # With the pods marked as a kubelet would, one may be evicted and a second may not.
    ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    for number in range(6):
        pod = ("-n", "replicated", "patch", "pod", f"kv-rdmakv-{number}")
        kubectl(*pod, "--subresource=status", "-p", json.dumps(ready))
    wait_until(
        lambda: get("replicated", "pdb", "kv-rdmakv")["status"]["disruptionsAllowed"] == 1,
        "the budget allows one",
    )

    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        (folder / "eviction").write_text(json.dumps(eviction))
        path = f"/api/v1/namespaces/replicated/pods/{name}/eviction"
        return kubectl("create", "--raw", path, "-f", folder / "eviction", check=False)

    assert evict("kv-rdmakv-0").returncode == 0
    assert "disruption budget" in evict("kv-rdmakv-1").stderr

    # Helm waits for the job, whose pod is admitted but has no node to run on.
    with contextlib.ExitStack() as stack:
        helm = stack.enter_context(subprocess.Popen(install("hooked", REPLICATED, folder)))
        stack.callback(helm.kill)
        await_pods("hooked", 1, "job-name=kv-rdmakv-create")
