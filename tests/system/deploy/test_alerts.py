"""The alert rules and the dashboard, under promtool."""

import json
import re

import yaml

from harness import run
from harness.process import ROOT, promtool

FOLDER = ROOT / "deploy/helm/rdmakv/monitoring"
GET = 'protocol="native",command="get"'


def syncs(slow):
    """Of 1,000 a minute, so many take over 0.5 s."""
    bucket = 'sync_duration_seconds_bucket{le="%s"}'
    quick = f"0+{1000 - slow}x20"
    every = "0+1000x20"
    return {bucket % 0.001: quick, bucket % 0.5: quick, bucket % 1: every, bucket % "+Inf": every}


# For each alert: series under which it fires after 20 minutes, and changes to them, any of which
# keeps it quiet. There is a sample a minute.
CASES = {
    "RdmakvDown": (
        {"up": "1 0x19", "build_info": "1 stale"},
        [{"up": "1x19 0"}, {"build_info": "_"}],
    ),
    "RdmakvNotReady": ({"ready": "1x9 0x10"}, [{"ready": "1x11 0x8"}]),
    "RdmakvRestarting": (
        {"uptime_seconds": "9 1 9 1 9 1+60x15"},
        [{"uptime_seconds": "9 1 9 1+60x17"}],
    ),
    "RdmakvDiskFailed": ({"disk_failed": "0x19 1"}, [{"disk_failed": "0x20"}]),
    "RdmakvDiskFull": ({"disk_full": "0x18 1 1"}, [{"disk_full": "0x19 1"}]),
    "RdmakvDiskBudgetNearlyUsed": (
        {"disk_used_bytes": "91x20", "disk_budget_bytes": "100x20", "disk_budget_evicts": "0x20"},
        [
            {"disk_used_bytes": "90x20"},
            {"disk_budget_bytes": "0x20"},
            {"disk_budget_evicts": "1x20"},
        ],
    ),
    "RdmakvDamagedData": (
        {"disk_damaged_reads_total": "0x5 1x14"},
        [{"disk_damaged_reads_total": "1x20"}],
    ),
    "RdmakvBackupFailed": ({"backup_failed": "1x20"}, [{"backup_failed": "1x19 0"}]),
    "RdmakvSlowSyncs": (syncs(20), [syncs(5)]),
    "RdmakvSlowRequests": (
        {"slow_requests_total": "0+600x20", f"requests_total{{{GET}}}": "0+10000x20"},
        [
            {"slow_requests_total": "0+400x20"},
            {"slow_requests_total": "0+9x20", f"requests_total{{{GET}}}": "0+9x20"},
        ],
    ),
    "RdmakvRequestErrors": (
        {f"request_errors_total{{{GET}}}": "0+600x20", f"requests_total{{{GET}}}": "0+10000x20"},
        [
            {f"request_errors_total{{{GET}}}": "0+400x20"},
            {f"request_errors_total{{{GET}}}": "0+9x20", f"requests_total{{{GET}}}": "0+9x20"},
        ],
    ),
    "RdmakvConnectionsNearLimit": (
        {"connections": "91x20", "connections_limit": "100x20"},
        [{"connections": "90x20"}],
    ),
    "RdmakvConnectionsRefused": (
        {"connections_refused_total": "0+1x20"},
        [{"connections_refused_total": "0x17 500x2"}],
    ),
    "RdmakvTooFewCopies": (
        {"cluster_copies": "1x20", "cluster_copies_required": "2x20", "cluster_primary": "1x20"},
        [{"cluster_copies": "2x20"}, {"cluster_primary": "0x20"}],
    ),
    "RdmakvEtcdUnreachable": (
        {"cluster_etcd_reachable": "1x17 0x2"},
        [{"cluster_etcd_reachable": "1x18 0 0"}],
    ),
    "RdmakvFailovers": (
        {"cluster_term": "1 2 3 4 5x16", "cluster_primary": "1x20"},
        [{"cluster_term": "1 2 3 4x17"}, {"cluster_primary": "0x20"}],
    ),
    "RdmakvRdmaErrors": (
        {"rdma_completion_errors_total": "0+70x20"},
        [{"rdma_completion_errors_total": "0+50x20"}],
    ),
    "RdmakvAuthenticationFailures": (
        {"auth_failures_total": "0x20", "tls_failures_total": "0+7x20"},
        [{"auth_failures_total": "0+5x20", "tls_failures_total": "0+5x20"}],
    ),
    "RdmakvReloadFailed": (
        {"auth_failed_reloads_total": "0x5 1x14", "tls_failed_reloads_total": "0x20"},
        [{"auth_failed_reloads_total": "1x20"}],
    ),
    "RdmakvCertificateExpiring": (
        {"tls_expiry_timestamp_seconds": f"{13 * 86400}x20"},
        [{"tls_expiry_timestamp_seconds": f"{15 * 86400}x20"}],
    ),
}


def rules():
    return yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]


def queries():
    panels = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", [])]


def scenario(rule, series, fires):
    def in_full(name):
        metric, _, labels = name.removesuffix("}").partition("{")
        return f'{"" if metric == "up" else "rdmakv_"}{metric}{{job="kv",instance="db1",{labels}}}'

    texts = {k: v.replace("{{ $labels.instance }}", "db1") for k, v in rule["annotations"].items()}
    alert = {
        "exp_labels": {"job": "kv", "instance": "db1", **rule["labels"]},
        "exp_annotations": texts,
    }
    return {
        "interval": "1m",
        "input_series": [{"series": in_full(name), "values": v} for name, v in series.items()],
        "alert_rule_test": [
            {"eval_time": "20m", "alertname": rule["alert"], "exp_alerts": [alert] if fires else []}
        ],
    }


def test_each_alert_fires_and_stays_quiet_just_short_of_that(folder):
    assert [rule["alert"] for rule in rules()] == list(CASES)
    tests = []
    for rule in rules():
        firing, changes = CASES[rule["alert"]]
        tests.append(scenario(rule, firing, True))
        tests += [scenario(rule, firing | change, False) for change in changes]
    whole = {"rule_files": [str(FOLDER / "alerts.yml")], "tests": tests}
    (folder / "tests.yml").write_text(yaml.safe_dump(whole))
    run(promtool(), "check", "rules", FOLDER / "alerts.yml")
    run(promtool(), "test", "rules", folder / "tests.yml")


def test_the_dashboards_queries_parse(folder):
    recorded = [
        {"record": f"panel{i}", "expr": query.replace("$__rate_interval", "5m")}
        for i, query in enumerate(queries())
    ]
    (folder / "rules.yml").write_text(
        yaml.safe_dump({"groups": [{"name": "a", "rules": recorded}]})
    )
    checked = run(promtool(), "check", "rules", folder / "rules.yml").stdout
    assert recorded and f"{len(recorded)} rules found" in checked


def test_alerts_and_dashboard_use_only_metrics_of_the_manual():
    """Other tests hold the manual to what servers expose."""
    documented = set(
        re.findall(r"`(rdmakv_\w+)", (ROOT / "docs/reference/monitoring.md").read_text())
    )
    used = re.findall(r"rdmakv_\w+", " ".join(queries() + [rule["expr"] for rule in rules()]))
    assert used and {name.removesuffix("_bucket") for name in used} <= documented
