"""The file, the environment and the flags, as people write them."""

import re
import socket

import pytest

from harness import PATIENCE_S, program, run
from harness.process import ROOT

SAMPLE = ROOT / "conf/kvserver.conf"


@pytest.fixture
def load(folder):
    """load(text, *flags, NAME="value") runs kvserver --print-config on a file with that text."""

    def load(text, *flags, **variables):
        path = folder / "my.conf"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        environment = ["HOME=/home/ada", *(f"{name}={text}" for name, text in variables.items())]
        command = [program("kvserver"), "--print-config", "--config", path, *flags]
        return run("env", "-u", "XDG_DATA_HOME", *environment, *command, check=False)

    return load


def settings(done):
    assert done.returncode == 0, done.stderr
    return dict(line.split(" = ", 1) for line in done.stdout.splitlines())


def complaint(done):
    assert done.returncode == 2 and not done.stdout
    return done.stderr


def test_flags_override_the_environment_which_overrides_the_file(load):
    text = "port = 1\nthreads = 1\npoll-us = 1\nbind = a\nbind = b\n"
    found = settings(load(text, "--poll-us", 3, RDMAKV_THREADS=2, RDMAKV_POLL_US=2))
    assert [found[name] for name in ("port", "threads", "poll-us", "bind")] == [*"123", "a,b"]
    assert settings(load(text, "--bind=c", "--bind", "d"))["bind"] == "c,d"
    assert settings(load(text, RDMAKV_BIND="e"))["bind"] == "e"


def test_the_variables_of_a_kubernetes_service_are_no_settings(load):
    links = {f"RDMAKV_{name}PORT": "tcp://127.0.0.1:7477" for name in ("", "RESP_", "METRICS_")}
    assert settings(load("port = 99", **links)) == settings(load("port = 99"))
    assert "RDMAKV_PORT: port is" in complaint(load("", RDMAKV_PORT="127.0.0.1:7477"))
    assert "RDMAKV_MEMORY: memory is" in complaint(load("", RDMAKV_MEMORY="tcp://127.0.0.1:7477"))
    assert "--port is" in complaint(load("", "--port", "tcp://127.0.0.1:7477"))


def test_the_environment_may_name_the_file(folder):
    (folder / "a").write_text("port = 99")
    command = ("env", f"RDMAKV_CONFIG={folder}/a", program("kvserver"), "--print-config")
    assert settings(run(*command))["port"] == "99"


@pytest.mark.parametrize(
    "text",
    [
        "memory = 4G\r\nwhen-full = refuse\r\n",
        "memory = 4GiB\rwhen-full = refuse\r",
        "\ufeffmemory = 4 gb\nwhen-full = refuse",
        "\ufeff# a comment\n[Memory]\n  MEMORY=4096M\n\tWhen_Full : REFUSE  \n",
        "memory = \"4 GB\" # big\nwhen full = 'refuse'; safe\n",
        "memory\u00a0=\u00a0\u201c4g\u201d\nwhen-full = refuse ; safe\n",
        "memory = 4294967296\t# bytes\n\n; another\nwhen-full = refuse\n",
    ],
)
def test_every_spelling_means_the_same(load, text):
    found = settings(load(text))
    assert (found["memory"], found["when-full"]) == ("4G", "refuse")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("/a b/c", "/a b/c"),
        ("/a#b # c", '"/a#b"'),
        ('"/a #b ;c" # d', '"/a #b ;c"'),
        ("/a=b:c", "/a=b:c"),
        ("~/data", "/home/ada/data"),
        pytest.param("/" + "x" * 4000, "/" + "x" * 4000, id="long"),
    ],
)
def test_paths_arrive_whole(load, written, meant):
    assert settings(load(f"data-dir = {written}\n"))["data-dir"] == meant


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("memroy = 4G", 'the nearest is "memory"'),
        ("--port = 1", 'the nearest is "port"'),
        ("durability = snyc", 'the nearest is "sync"'),
        ("log-level = warn", 'the nearest is "warning"'),
        ("insecure = ture", 'the nearest is "true"'),
        ("huge-pages = on", "use one of off|transparent|hugetlb\n"),
        ("port = 70000", 'the nearest is "65535"'),
        ("port = 99999999999999999999999", 'the nearest is "65535"'),
        ("threads = -1", 'the nearest is "1"'),
        ("traffic-class = 256", 'the nearest is "255"'),
        ("heartbeat-ms = 5s", "use a whole number from 1 to 86400000\n"),
        ("memory = 4 gigs", 'the nearest is "4G"'),
        ("memory = 1,5G", 'the nearest is "1536M"'),
        ("memory = 512", 'the nearest is "512M"'),
        ("memory = 1M", 'the nearest is "4M"'),
        ("memory = plenty", "such as 512M or 4GiB\n"),
        ("slice-size = 500M", 'the nearest is "512M"'),
        ("slice-size = 1M\nhuge-pages = hugetlb", "2M or more"),
        ("when-disk-full = evict", "needs a --disk-budget"),
        *((f"cpus = {bad}", "such as 0-3,8") for bad in ("3-1", "0,0", "0-", "all", "0-300")),
        ("memory = # none", "needs a value"),
        ("memory 4G", '"key = value"'),
        ("poll-us = 2", "already set on line 2"),
        ('socket = "/a', "not closed"),
        ('bind = "a", "b"', "after its closing quote"),
        pytest.param("socket = " + "x" * 5000, "bytes long", id="long"),
    ],
)
def test_a_mistake_names_its_line_and_what_is_right(load, line, says):
    message = complaint(load(f"# first\r\npoll-us = 1\n\n{line}\nmax-connections = 5\n"))
    assert "my.conf, line 4: " in message and says in message


def test_a_mistake_that_shows_only_at_the_start_names_its_line_too(serve, folder):
    (folder / "my.conf").write_text("\ncpus = 8000\n")
    log = serve(start=False, config=folder / "my.conf").fail_to_start(2)
    assert "my.conf, line 2: --cpus has processor 8000" in log
    log = serve(start=False, config=folder / "my.conf", cpus=8001).fail_to_start(2)
    assert "processor 8001" in log and "my.conf" not in log


def test_other_sources_of_mistakes_are_named(load, folder):
    assert "RDMAKV_MEMORY: memory is" in complaint(load("", RDMAKV_MEMORY="x"))
    assert 'the nearest is "threads"' in complaint(load("", "--thread", 2))
    assert "--port needs a value" in complaint(load("", "--port"))
    assert "--config needs a value" in complaint(load("", "--config="))
    assert "save the file as UTF-8" in complaint(load("port = 1\n".encode("utf-16")))
    assert "No such file" in complaint(load("", "--config", folder / "absent"))
    assert "Is a directory" in complaint(load("", "--config", folder))


def test_printed_settings_read_back_the_same(load):
    first = load("", "--memory=1.5G", "--insecure", "--data-dir", '/a "b" #c', "--cpus", "1, 0")
    assert settings(first)["threads"] == "2"
    assert settings(load(first.stdout)) == settings(first)


def test_the_sample_has_every_setting_with_its_true_default_and_its_cost(load):
    text = SAMPLE.read_text()
    stanzas = re.findall(r"^# Default: (.+)\n# Cost: .+\n(?:# .+\n)*#([a-z-]+) = (.+)", text, re.M)
    listed = dict(
        re.findall(r"^  --(\S+).*\n(.*)", run(program("kvserver"), "--help").stdout, re.M)
    )
    assert sorted(name for _, name, _ in stanzas) == sorted(listed)

    defaults = settings(load(""))
    assert settings(load(text)) == defaults
    worked_out = {"threads", "slice-size", "data-dir"}
    for default, name, example in stanzas:
        if name in defaults.keys() - worked_out:
            assert default == example == defaults[name], name
        else:
            assert name in settings(load(f"{name} = {example}"))


@pytest.mark.parametrize("name", ["resp-port", "metrics-port", "disk-budget", "log-size"])
def test_the_help_gives_the_samples_default(name):
    default = re.search(rf"# Default: (.+)\n# Cost: .+\n#{name} = ", SAMPLE.read_text())[1]
    said = re.search(rf"  --{name} .*\n(.*)", run(program("kvserver"), "--help").stdout)[1]
    assert said.endswith(f"Default: {default}.") and default != "none"


def test_zero_takes_back_a_port_or_a_disk_budget(load):
    text = "resp-port = 1\nmetrics-port = 2\ndisk-budget = 1G\n"
    flags = ("--resp-port=0", "--metrics-port=0", "--disk-budget=0")
    assert settings(load(text, *flags)) == settings(load(""))
    assert "use 0, or a size from 4" in complaint(load("disk-budget = 1M"))
    assert "needs a --disk-budget" in complaint(load("disk-budget = 0\nwhen-disk-full = evict"))
    assert "use a size" in complaint(load("memory = 0"))


@pytest.mark.parametrize(
    ("durability", "idle"),
    [("none", ["log-size", "disk-budget", "when-disk-full"]), ("async", ["when-full"])],
)
def test_a_setting_with_no_effect_earns_a_warning(serve, durability, idle):
    options = {"log_size": "1M", "disk_budget": "8M", "when_disk_full": "evict"}
    server = serve(durability=durability, when_full="refuse", **options)
    assert re.findall(r"warning: --(\S+) has no effect", server.log) == idle
    assert "no effect" not in serve(durability=durability).log


@pytest.mark.parametrize("abstract", [False, True])
def test_the_service_manager_hears_of_readiness_and_of_the_stop(serve, folder, cleanup, abstract):
    manager = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind("\0" * abstract + f"{folder}/notify")
    prefix = ["env", f"NOTIFY_SOCKET={'@' * abstract}{folder}/notify"]
    manager.settimeout(PATIENCE_S)

    server = serve(prefix=prefix)
    assert manager.recv(100) == b"READY=1"
    serve(prefix=prefix, port=server.port, start=False).fail_to_start()  # which must say nothing
    server.stop()
    assert manager.recv(100) == b"STOPPING=1"


def test_a_missing_service_manager_does_not_stop_the_server(serve, folder):
    server = serve(prefix=["env", f"NOTIFY_SOCKET={folder}/absent"])
    assert server.stat("keys") == 0
    server.stop()
    assert "cannot send READY=1" in server.log
