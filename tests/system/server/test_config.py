"""The file, the environment and the flags, as people write them."""

import os
import re
import socket

import pytest

from harness import PATIENCE_S, program, run
from harness.process import ROOT

SAMPLE = ROOT / "conf/kvserver.conf"

# Hides this machine's cgroup, whose limits would change the defaults.
UNCONFINED = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
UNCONFINED += ['mount --bind /dev/null /proc/$$/cgroup; exec "$@"', "-"]


@pytest.fixture
def load(folder):
    """load(text, *flags, NAME="value") runs kvserver --print-config on a file with that text."""

    def load(text, *flags, **variables):
        path = folder / "my.conf"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        environment = ["HOME=/home/ada", *(f"{name}={text}" for name, text in variables.items())]
        command = [program("kvserver"), "--print-config", "--config", path, *flags]
        return run(*UNCONFINED, "env", "-u", "XDG_DATA_HOME", *environment, *command, check=False)

    return load


def kvserver(*words):
    return run(program("kvserver"), *words, check=False)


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
    links = {}
    for service in ("", "_RESP", "_METRICS", "_ETCD", "_SHARD_1", "_DATA", "_MEMORY"):
        name = f"RDMAKV{service}"
        links |= {f"{name}_SERVICE_HOST": "127.0.0.1", f"{name}_PORT": "tcp://127.0.0.1:7477"}
        links |= {f"{name}_SERVICE_PORT{port}": "7477" for port in ("", "_NATIVE")}
        for protocol in ("TCP", "UDP", "SCTP"):
            parts = ("", "_PROTO", "_PORT", "_ADDR")
            links |= {f"{name}_PORT_7477_{protocol}{part}": "7477" for part in parts}
    links["RDMAKV_METRICS_PORT"] = "udp://127.0.0.1:7477"
    done = load("port = 99", **links)
    assert settings(done) == settings(load("port = 99")) and not done.stderr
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
        "disk-budget = 4G\r\nwhen-full = refuse\r\n",
        "disk-budget = 4GiB\rwhen-full = refuse\r",
        "\ufeffdisk-budget = 4 gb\nwhen-full = refuse",
        "\ufeff# a comment\n[Memory]\n  DISK_BUDGET=4096M\n\tWhen_Full : REFUSE  \n",
        "disk-budget = \"4 GB\" # big\nwhen full = 'refuse'; safe\n",
        "disk-budget\u00a0=\u00a0\u201c4g\u201d\nwhen-full = refuse ; safe\n",
        "disk-budget = 4294967296\t# bytes\n\n; another\nwhen-full = refuse\n",
    ],
)
def test_every_spelling_means_the_same(load, text):
    found = settings(load(text))
    assert (found["disk-budget"], found["when-full"]) == ("4G", "refuse")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("/a b/c", "/a b/c"),
        ("/a#b # c", '"/a#b"'),
        ('"/a #b ;c" # d', '"/a #b ;c"'),
        ("/a=b:c", "/a=b:c"),
        ("~/data", "/home/ada/data"),
        ("~", "/home/ada"),
        ("/costs in $/5%", "/costs in $/5%"),
        ("/old memory/port", "/old memory/port"),
        pytest.param("/" + "x" * 3800, "/" + "x" * 3800, id="long"),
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
        ("shards db1:7477", '"key = value"'),
        *(
            (f"data-dir = {path}", f'data-dir is "{path}"; variables are not expanded')
            for path in ("$HOME/kv", "${HOME}/kv", "/srv/kv-$USER", "$(pwd)/kv", "`pwd`", "%h/kv")
        ),
        ('socket = "$XDG_RUNTIME_DIR/kv"', "variables are not expanded"),
        ("bind = $POD_IP", "variables are not expanded"),
        ("data-dir = ~ada/kv", "only ~/ is expanded"),
        ("data-dir = /srv/kv memory = 1G", "give each setting a line"),
        ("data-dir = /srv/kv --insecure", "give each setting a line"),
        ("data-dir == /srv/kv", "would become part of it"),
        ("data-dir = /srv/kv;", "punctuation"),
        ("data-dir = /srv/kv // the fast disk", "a comment begins with #"),
        ("[network] port = 7000", '"port" follows a section'),
        ("\ufeff [network]port=7000", '"port" follows a section'),
        ("[port = 7000]", "only names a section"),
        ("[network", "not closed"),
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
    assert "--config needs a value" in complaint(kvserver("--config="))
    assert "save the file as UTF-8" in complaint(load("port = 1\n".encode("utf-16")))
    assert "save the file as UTF-8" in complaint(load("data-dir = /donn\xe9es".encode("latin-1")))
    assert "No such file" in complaint(kvserver("--print-config", "--config", folder / "absent"))
    assert "Is a directory" in complaint(kvserver("--print-config", "--config", folder))
    assert "--config is given twice" in complaint(load("", "--config", folder / "my.conf"))


def test_a_section_may_have_a_comment_but_gives_a_key_no_other_meaning(load):
    assert settings(load("[network] # ours\nport = 99\n[a];b\n"))["port"] == "99"
    assert "write metrics-port" in complaint(load("[metrics]\nport = 9477\n"))
    assert "write resp-port" in complaint(load("[Redis]\nport = 6379\n"))


@pytest.mark.parametrize("value", ["$HOME/kv", '"/srv/kv"', "/srv/kv\r", " /srv/kv"])
def test_a_path_that_no_shell_has_seen_is_refused_from_every_source(load, value):
    assert "RDMAKV_DATA_DIR: data-dir is" in complaint(load("", RDMAKV_DATA_DIR=value))
    assert "--data-dir is" in complaint(load("", "--data-dir", value))


def test_a_folder_that_really_has_such_a_name_may_be_named(load, folder):
    (folder / "$HOME").mkdir()
    assert settings(load(f"data-dir = {folder}/$HOME/kv"))["data-dir"] == f"{folder}/$HOME/kv"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("RDMAKV_SECRETFILE", "RDMAKV_SECRET_FILE"),
        ("RDMAKV_SECRET", "RDMAKV_SECRET_FILE"),
        ("RDMAKV_PASSWORD", "RDMAKV_SECRET_FILE"),
        ("RDMAKV_MAXMEMORY", "RDMAKV_MEMORY"),
        ("RDMAKV_DATA_DIRECTORY", "RDMAKV_DATA_DIR"),
        ("RDMAKV_DATA-DIR", "RDMAKV_DATA_DIR"),
        ("RDMAKV_PROT", "RDMAKV_PORT"),
        ("rdmakv_port", "RDMAKV_PORT"),
        ("RDMAKV_CONFIG_FILE", "RDMAKV_CONFIG"),
    ],
)
def test_a_mistyped_variable_is_refused_by_name(load, typed, meant):
    message = complaint(load("", **{typed: "hunter2"}))
    assert f"{typed} is no setting; use {meant}," in message and "hunter2" not in message
    assert settings(load("", **{typed: ""}))


def test_a_variable_that_is_like_no_setting_is_named_and_stops_nothing(load, serve):
    assert "RDMAKV_VERSION is no setting" in serve(prefix=["env", "RDMAKV_VERSION=1"]).log
    done = load("", RDMAKV_URL="rkv://localhost", RDMAKV_ETCD_IMAGE="debian")
    assert settings(done) == settings(load("")) and not done.stderr


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("requirepass", 'use "secret-file"'),
        ("maxmemory", 'use "memory"'),
        ("maxmemory-policy", 'use "when-full"'),
        ("appendonly", 'use "durability"'),
        ("dir", 'use "data-dir"'),
        ("maxclients", 'use "max-connections"'),
        ("replicaof", 'use "etcd"'),
        ("unixsocket", 'use "socket"'),
    ],
)
def test_a_setting_of_redis_names_its_counterpart(load, name, says):
    for done in (load("", f"--{name}", "hunter2"), load(f"{name} hunter2"), load(f"{name} a=b")):
        assert says in complaint(done) and "hunter2" not in done.stderr


def test_a_word_that_is_far_from_every_setting_suggests_none(load):
    assert 'there is no setting "frobnicate"\n' in complaint(load("", "--frobnicate"))
    assert "stays in the foreground" in complaint(load("", "--daemonize", "yes"))


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["--mem", "8M"], 'the nearest is "memory"'),
        (["--mem"], 'the nearest is "memory"'),
        (["--insec"], 'the nearest is "insecure"'),
        (["--log=debug"], 'there is no setting "log"'),
        (["--vers"], "the nearest is --version"),
        (["--check=yes"], "--check takes no value"),
        (["-port", "1"], "the nearest is --port"),
        (["-hx"], "there is no flag -hx"),
        (["--data-dir", "--insecure"], "--data-dir needs a value"),
        (["--insecure", "no"], '"no" is not a flag'),
        (["--", "--insecure"], '"--insecure" is not a flag'),
    ],
)
def test_a_flag_is_spelt_out_and_has_its_own_value(load, words, says):
    assert says in complaint(load("", *words))


def test_a_flag_is_spelt_as_freely_as_a_key(load):
    found = settings(load("insecure = yes", "--Poll_US", 5, "--insecure=no", "--data-dir=--x"))
    assert (found["poll-us"], found["insecure"], found["data-dir"]) == ("5", "no", "--x")


ETCD = {"etcd": "http://127.0.0.1:1", "durability": "sync"}


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"shards": "127.0.0.1:1,127.0.0.1:1"}, "--shards"),
        ({"shards": "127.0.0.1:1 slots 0-9", "shard_self": "127.0.0.1:1"}, "--shards"),
        ({"shards": "127.0.0.1:1,127.0.0.1:2"}, "do not single out"),
        ({"shards": "127.0.0.1:1", "shard_self": "127.0.0.1:2"}, "does not list"),
        ({"shard_self": "127.0.0.1:1"}, "--shard-self needs --shards"),
        ({"bind": "127.0.0.1:7477"}, "without a port"),
        ({"bind": ","}, "names no address"),
        ({"bind": "192.0.2.1"}, "beyond loopback"),
        ({"port": 7, "resp_port": 7}, "--resp-port is the same as --port"),
        ({"resp_port": 7, "metrics_port": 7}, "--metrics-port is the same as --resp-port"),
        ({"socket": "/" + "x" * 107}, "--socket is over 107 bytes"),
        ({"durability": "sync", "data_dir": "/" + "x" * 4000}, "--data-dir is over"),
        ({"read_only_secret_file": "/absent"}, "needs a --secret-file"),
        ({"memory": "513M", "slice_size": "1M"}, "more than 512 slices"),
        ({"cluster_name": "ours"}, "--cluster-name needs --etcd"),
        ({"etcd_user": "ada"}, "--etcd-user needs --etcd"),
        ({"advertise": "127.0.0.1"}, "--advertise needs --etcd"),
        ({**ETCD, "advertise": "0.0.0.0"}, "no address that others can dial"),
        ({**ETCD, "etcd": "127.0.0.1:1"}, "is not http://"),
        ({**ETCD, "cluster_name": "a/b"}, "letters, digits"),
        ({**ETCD, "etcd_user": "ada"}, "go together"),
    ],
)
def test_print_config_refuses_what_a_start_refuses(serve, options, says):
    server = serve(start=False, **options)
    assert says in complaint(run(*server.command(), "--print-config", check=False))
    assert says in server.fail_to_start(2)


def test_a_value_can_neither_forge_a_printed_line_nor_drive_the_terminal(load):
    message = complaint(load("", "--data-dir", "/a\x1b[2J\ninsecure=yes"))
    assert "/a\\x1b[2J\\x0ainsecure" in message


@pytest.mark.parametrize("flag", ["--help", "--version", "--print-config"])
@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_output_that_was_lost_is_a_failure(flag, redirection):
    done = run("sh", "-c", f'"$@" {redirection}', "-", program("kvserver"), flag, check=False)
    assert done.returncode == 1 and "write standard output" in done.stderr


def test_no_file_or_socket_takes_the_place_of_a_closed_stream(serve):
    server = serve(durability="sync", prefix=["sh", "-c", 'exec "$@" <&- >&-', "-"])
    assert [os.readlink(f"/proc/{server.pid}/fd/{number}") for number in (0, 1)] == ["/", "/"]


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
    worked_out = {"threads", "slice-size", "data-dir", "backup-dir"}
    examples = {name: example for _, name, example in stanzas}
    etcd = [name for name in examples if name.startswith("etcd")] + ["advertise", "min-copies"]
    etcd.append("zone")
    together = [etcd, ["shards", "shard-self"], ["bind", "secret-file", "read-only-secret-file"]]
    together.append(["tls-cert-file", "tls-key-file", "tls-ca-file"])
    for default, name, example in stanzas:
        if name in defaults.keys() - worked_out:
            assert default == example == defaults[name], name
        else:
            names = next((names for names in together if name in names), [name])
            lines = [f"{n} = {examples[n]}\n" for n in names]
            lines += ["durability = none\n"] if name == "namespaces" else []
            assert name in settings(load("".join(lines)))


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
    [("none", ["data-dir", "log-size", "disk-budget", "when-disk-full"]), ("async", ["when-full"])],
)
def test_a_setting_with_no_effect_earns_a_warning(serve, folder, durability, idle):
    options = {"log_size": "1M", "disk_budget": "8M", "when_disk_full": "evict"}
    server = serve(durability=durability, when_full="refuse", data_dir=folder / "kv", **options)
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
    serve(prefix=prefix, cpus=8000, start=False).fail_to_start(2)  # which must say nothing
    server.stop()
    assert manager.recv(100) == b"STOPPING=1"


def test_a_missing_service_manager_does_not_stop_the_server(serve, folder):
    server = serve(prefix=["env", f"NOTIFY_SOCKET={folder}/absent"])
    assert server.stat("keys") == 0
    server.stop()
    assert "cannot send READY=1" in server.log
