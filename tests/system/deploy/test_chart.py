"""The chart as Helm renders it, and real programs under what it renders."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml
from chart import CHART, EVERYTHING, REPLICATED, SHAPES, flags_for

from harness import PATIENCE_S, program, rdma_address, run
from harness.process import BUILD, ROOT


@pytest.fixture
def render(folder):
    def render(values):
        text = run("helm", "template", "kv", CHART, "-n", "prod", *flags_for(values, folder)).stdout
        return {item["kind"]: item for item in yaml.safe_load_all(text) if item}

    return render


def container_of(item):
    return item["spec"]["template"]["spec"]["containers"][0]


def variables_of(container):
    """As the kubelet gives them to the second pod."""
    known = {"POD_NAME": "kv-rdmakv-1", "POD_IP": "192.0.2.9", "NODE_NAME": "node1"}
    return [
        item["name"] + "=" + re.sub(r"\$\((\w+)\)", lambda name: known[name[1]], item["value"])
        for item in container["env"]
        if "value" in item
    ]


@pytest.mark.helm
@pytest.mark.parametrize("shape", SHAPES)
def test_chart_gives_settings_that_the_server_takes(render, folder, shape):
    run("helm", "lint", "--strict", CHART, *flags_for(SHAPES[shape], folder))
    container = container_of(render(SHAPES[shape])["StatefulSet"])
    done = run("env", *variables_of(container), program("kvserver"), "--print-config")
    assert "warning" not in done.stderr
    settings = dict(line.split(" = ") for line in done.stdout.splitlines() if " = " in line)
    domain = "kv-rdmakv-pods.prod.svc.cluster.local"
    expected = {
        "lone": {"memory": "1G", "rdma": "off", "data-dir": "/data/store"},
        "cache": {"durability": "none", "shard-self": f"kv-rdmakv-1.{domain}:7477"},
        "sharded": {"rdma": "auto"},
        "replicated": {"advertise": f"kv-rdmakv-1.{domain}", "cluster-name": "prod.kv"},
        "everything": {"advertise": "node1.fabric.test", "slowlog-us": "20000000"},
    }[shape]
    assert expected.items() <= settings.items()
    mounted = tuple(mount["mountPath"] + "/" for mount in container["volumeMounts"])
    assert all(path.startswith(mounted) for path in settings.values() if path.startswith("/"))


@pytest.mark.helm
def test_chart_refuses_values_that_would_mislead(folder):
    for values, cause in [
        ({"replicas": 1}, "replicas need etcd.urls"),
        (REPLICATED | {"durability": "async"}, "must be sync"),
        ({"tls": {"clientCertificates": True}}, "needs tls.existingSecret"),
        ({"settings": {"memory": "4G"}}, "set by the chart's own values"),
        ({"replicaCount": 3}, "replicaCount"),
        ({"memory": "4G"}, "memory"),
    ]:
        done = run("helm", "template", CHART, *flags_for(values, folder), check=False)
        assert done.returncode and cause in done.stderr
    assert "set image.repository" in run("helm", "template", CHART, check=False).stderr


@pytest.mark.helm
def test_chart_ships_the_rules_and_the_dashboard_unchanged(render):
    items = render(
        EVERYTHING | {"monitoring": {"podMonitor": True, "rules": True, "dashboard": True}}
    )
    folder = CHART / "monitoring"
    assert items["PrometheusRule"]["spec"] == yaml.safe_load((folder / "alerts.yml").read_text())
    assert items["ConfigMap"]["data"]["rdmakv.json"] == (folder / "dashboard.json").read_text()
    labels = items["StatefulSet"]["spec"]["template"]["metadata"]["labels"]
    assert items["PodMonitor"]["spec"]["selector"]["matchLabels"] == labels


@pytest.mark.helm
def test_chart_job_waits_for_every_server_and_creates_the_cluster_once(
    render, make_cluster, cleanup
):
    command = container_of(render(REPLICATED | {"shards": 1})["Job"])["command"]
    cluster = make_cluster(shards=2, create=False, cluster_name="prod.kv")
    cluster.await_registered()
    variables = {"PATH": f"{BUILD}/bin:{os.environ['PATH']}", "RDMAKV_URL": cluster.url()}
    job = cleanup.enter_context(
        subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)
    )
    cleanup.callback(job.kill)
    assert job.stdout.readline() == "2 of 3 servers have registered\n"
    cluster.add_member()
    assert job.wait(PATIENCE_S) == 0
    assert len(cluster.replica_group()) == 3
    status = json.dumps(cluster.status()["shards"][0]["slots"])
    assert subprocess.run(command, env=variables, timeout=PATIENCE_S, check=False).returncode == 0
    assert json.dumps(cluster.status()["shards"][0]["slots"]) == status


@pytest.mark.lab
@pytest.mark.roce  # siw pays no heed to the capability
def test_chart_command_locks_memory_with_no_ulimit_and_no_root(serve, connect, folder):
    """The first setpriv leaves the process as a container runtime does for the chart's pod."""
    capability = re.search(r"setcap (\S+) ", (ROOT / "docker/Dockerfile").read_text())[1]
    words = re.search(
        r"command: \[(setpriv.*), kvserver\]", (CHART / "templates/statefulset.yaml").read_text()
    )
    name, *flags = words[1].split(", ")
    shutil.copy(shutil.which("setpriv"), folder / name)
    run("setcap", capability, folder / name)
    folder.chmod(0o777)
    runtime = ["prlimit", f"--memlock={8 << 20}", "setpriv", "--reuid=7477", "--regid=7477"]
    runtime += ["--clear-groups", "--bounding-set=-all,+ipc_lock", "--no-new-privs"]
    # A copy, since that user may be unable to reach the build.
    copy = shutil.copy(program("kvserver"), folder)

    def pod(prefix):
        server = serve(start=False, socket=folder / "sock", bind=rdma_address())
        flags = server.command()[1:]
        server.command = lambda: ["env", "-u", "LD_PRELOAD", *runtime, *prefix, copy, *flags]
        return server

    assert "memlock limit is 8 MiB" in pod(["env"]).fail_to_start()
    server = pod([str(folder / name), *flags]).start()
    client = connect(server.url("rdma"))
    client.fill("key", 10, 100)
    assert client.hits("key", 10, 100) == 10 and server.memory_kib("VmPin") >= 32 << 10
