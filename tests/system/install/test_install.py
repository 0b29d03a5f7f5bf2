"""The package, unpacked outside the checkout and used as a stranger would."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import program, run
from harness.process import BUILD, ROOT

# They share one package, and cpack and cmake --install both write in the build's folder.
pytestmark = pytest.mark.xdist_group("install")

BUILD_PATIENCE_S = 1800


def slowly(*command):
    """Compilers give way to the tests that run beside them."""
    words = ["nice", *map(str, command)]
    done = subprocess.run(
        words, capture_output=True, text=True, timeout=BUILD_PATIENCE_S, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def deb(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    slowly("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    (package,) = folder.glob("rdmakv_*.deb")
    return package


@pytest.fixture(scope="module")
def root(deb):
    run("dpkg-deb", "--raw-extract", deb, deb.parent / "root")
    return deb.parent / "root"


@pytest.fixture(scope="module")
def libdir(root):
    return next(root.rglob("librdmakv.so")).parent


@pytest.fixture
def outside(folder):
    return Path(shutil.copytree(Path(__file__).parent / "outside", folder / "outside"))


def needed(path):
    return set(re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", path).stdout))


def test_the_package_names_what_it_needs(deb, root):
    depends = run("dpkg-deb", "--field", deb, "Depends").stdout
    names = {entry.split()[0] for entry in depends.split(",")}
    assert names >= {"adduser", "ibverbs-providers", "libibverbs1", "librdmacm1", "liburing2"}
    assert names >= {"libc6", "liblmdb0", "libinih1", "libjansson4"}
    assert (root / "DEBIAN/conffiles").read_text() == "/etc/rdmakv/kvserver.conf\n"
    assert "ldconfig" in (root / "DEBIAN/triggers").read_text()
    assert "Apache License" in (root / "usr/share/doc/rdmakv/copyright").read_text()
    listing = run("dpkg-deb", "--contents", deb).stdout.splitlines()
    assert all(" root/root " in line for line in listing)
    assert not [line for line in listing if line[0] != "l" and "w" in line[4:10]]


def test_the_library_has_a_soname_and_exports_only_its_header(root, libdir):
    library = libdir / "librdmakv.so.0"
    assert "soname: [librdmakv.so.0]" in run("readelf", "-d", library).stdout
    others = {name.split(".")[0] for name in needed(library) if not name.startswith("ld-")}
    assert others == {"libc", "libibverbs", "librdmacm", "libsodium", "libssl", "libcrypto"}
    exported = re.findall(r" T (\w+)@@", run("nm", "-D", "--defined-only", library).stdout)
    header = (root / "usr/include/rdmakv.h").read_text()
    assert sorted(exported) == sorted(re.findall(r"^RKV_API [^(]*?(\w+)\(", header, re.M))


@pytest.mark.parametrize(
    ("compiler", "source", "static"),
    [("cc", "hello.c", False), ("c++", "hello.cpp", False), ("cc", "hello.c", True)],
)
def test_pkg_config_builds_a_program(libdir, outside, serve, compiler, source, static):
    search = f"PKG_CONFIG_PATH={libdir}/pkgconfig"
    asked = ["--cflags", "--libs", *["--static"] * static]
    flags = run("env", search, "pkg-config", *asked, "rdmakv").stdout.split()
    if static:
        flags[flags.index("-lrdmakv")] = "-l:librdmakv.a"
    hello = outside / "hello"
    slowly(compiler, "-Wall", "-Wextra", "-Werror", outside / source, "-o", hello, *flags)
    assert ("librdmakv.so.0" in needed(hello)) != static
    said = run("env", f"LD_LIBRARY_PATH={libdir}", hello, serve().url("local")).stdout
    assert said == ("hello from C\n" if source == "hello.c" else "hello from C++\n")


def build_and_greet(outside, url, *options, environment=()):
    built = outside / "build"
    slowly("env", *environment, "cmake", "-G", "Ninja", "-S", outside, "-B", built, *options)
    slowly("cmake", "--build", built)
    said = [run(built / name, url).stdout for name in ("hello_c", "hello_cpp", "hello_static")]
    assert said == ["hello from C\n", "hello from C++\n", "hello from C\n"]
    assert "librdmakv.so.0" not in needed(built / "hello_static")
    return built


def test_find_package_builds_programs(root, outside, serve):
    build_and_greet(outside, serve().url("tcp"), f"-DCMAKE_PREFIX_PATH={root}/usr")


def test_a_later_major_release_keeps_the_soname_and_stands_in_for_this_one(folder):
    source, built = folder / "source", folder / "built"
    for part in ("client", "common", "include", "packaging"):
        shutil.copytree(ROOT / part, source / part)
    text = (ROOT / "CMakeLists.txt").read_text()
    (source / "CMakeLists.txt").write_text(re.sub(r"(?<=rdmakv VERSION )\S+", "99.0.0", text))
    slowly("cmake", "-G", "Ninja", "-S", source, "-B", built, "-DRKV_CLIENT_ONLY=ON")
    assert "SONAME = librdmakv.so.0\n" in (built / "build.ninja").read_text()

    (folder / "ask.cmake").write_text(
        "set(PACKAGE_FIND_VERSION 0.1)\n"
        "set(PACKAGE_FIND_VERSION_MAJOR 0)\n"
        f"include({built}/packaging/rdmakv-config-version.cmake)\n"
        'message("${PACKAGE_VERSION} ${PACKAGE_VERSION_COMPATIBLE}")\n'
    )
    assert run("cmake", "-P", folder / "ask.cmake").stderr == "99.0.0 TRUE\n"


def test_a_project_takes_the_client_alone_from_git(folder, outside, serve):
    # A copy, so that it is the working tree that is tested. It has no server to build.
    repository = folder / "repository"
    for part in ("client", "common", "include"):
        shutil.copytree(ROOT / part, repository / part)
    shutil.copy(ROOT / "CMakeLists.txt", repository)
    git = ("git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@invalid")
    for command in ("init -b main", "add .", "commit --no-gpg-sign -m all"):
        run(*git, *command.split())

    # pkg-config finds only what the client may need.
    (folder / "pc").mkdir()
    for name in ("libibverbs", "librdmacm", "libsodium", "libxxhash", "openssl"):
        flags = run("pkg-config", "--cflags", name).stdout, run("pkg-config", "--libs", name).stdout
        text = f"Name: {name}\nDescription: -\nVersion: 3\nCflags: {flags[0]}Libs: {flags[1]}"
        (folder / f"pc/{name}.pc").write_text(text)
    built = build_and_greet(
        outside,
        serve().url("local"),
        f"-DREPOSITORY=file://{repository}",
        environment=[f"PKG_CONFIG_LIBDIR={folder}/pc", "PKG_CONFIG_PATH="],
    )
    run("cmake", "--install", built, "--prefix", folder / "theirs")
    assert not (folder / "theirs").exists()
    assert "CMAKE_BUILD_TYPE:STRING=\n" in (built / "CMakeCache.txt").read_text()


def test_installing_again_keeps_the_operators_settings(folder):
    install = ("cmake", "--install", BUILD, "--prefix", folder / "a b", "--component", "service")
    run(*install)
    settings = folder / "a b/etc/rdmakv/kvserver.conf"
    assert (
        f'--config "{settings}"' in (folder / "a b/lib/systemd/system/rdmakv.service").read_text()
    )
    settings.write_text("port = 1\n")
    run(*install)
    assert settings.read_text() == "port = 1\n"


def test_the_scripts_make_the_user_and_start_nothing(root, folder):
    """They run with nothing on the PATH but commands that record their arguments."""
    for name in ("adduser", "getent", "systemctl", "deb-systemd-invoke", "rm"):
        record = f'#!/bin/sh\necho {name} "$@" >>{folder}/calls\n[ {name} != getent ]\n'
        (folder / name).write_text(record)
        (folder / name).chmod(0o755)
    for script, action in (("postinst", "configure"), ("prerm", "remove"), ("postrm", "purge")):
        run("env", f"PATH={folder}", root / "DEBIAN" / script, action)
    calls = (folder / "calls").read_text()
    assert re.search(r"^adduser .*--system --group .* rdmakv$", calls, re.M)
    assert not re.search(r"start|enable|^rm .*/var/lib", calls, re.M)
    assert not list(root.rglob("*.wants"))


@pytest.fixture(scope="module")
def unit(root):
    return root / "usr/lib/systemd/system/rdmakv.service"


def values(unit, key):
    return re.findall(rf"^{key}=(.*)", unit.read_text(), re.M)


def test_systemd_accepts_the_unit_and_rates_it_hardened(root, unit, folder):
    moved = folder / unit.name
    moved.write_text(unit.read_text().replace('"/usr/bin', f'"{root}/usr/bin'))
    verified = run("systemd-analyze", "verify", "--man=no", moved)
    assert unit.name not in verified.stdout + verified.stderr
    rating = ("systemd-analyze", "security", "--offline=yes", "--threshold=20", "--json=short")
    assert json.loads(run(*rating, moved).stdout)


def test_the_unit_never_gives_up_restarting(unit):
    before_the_service = unit.read_text().partition("[Service]")[0]
    assert "\nStartLimitIntervalSec=0\n" in before_the_service  # systemd reads it in [Unit] only
    assert values(unit, "Restart") == ["on-failure"]


def test_the_build_refuses_an_inih_whose_options_it_cannot_set(folder):
    """Upstream's has them as macros, which count only when inih itself is compiled."""
    (folder / "ini.h").write_text("#define INI_MAX_LINE 200\n#define INI_ALLOW_MULTILINE 1\n")
    (folder / "inih.pc").write_text(
        f"Name: inih\nDescription: -\nVersion: 58\nCflags: -I{folder}\n"
    )
    command = ("cmake", "-G", "Ninja", "-S", ROOT, "-B", folder / "build")
    done = run("env", f"PKG_CONFIG_PATH={folder}", *command, check=False)
    assert done.returncode and "options at run time" in " ".join(done.stderr.split())


def system_calls(name):
    if not name.startswith("@"):
        return {name}
    lines = run("systemd-analyze", "syscall-filter", name).stdout.splitlines()[1:]
    members = (line.strip() for line in lines)
    return set().union(*(system_calls(each) for each in members if each and each[0] != "#"))


def test_the_units_filter_allows_every_call_that_a_server_makes(unit, serve, folder):
    allowed = set()
    for rule in values(unit, "SystemCallFilter"):
        calls = set().union(*map(system_calls, rule.lstrip("~").split()))
        allowed = allowed - calls if rule.startswith("~") else allowed | calls
    assert allowed >= {"io_uring_setup", "io_uring_enter", "io_uring_register", "ioctl"}

    trace = ["strace", "--daemonize", "--follow-forks", "-o", str(folder / "trace")]
    server = serve(
        prefix=trace, durability="sync", log_size="1M", cpus=min(os.sched_getaffinity(0))
    )
    run(program("kvctl"), "-s", server.url("local"), "put", "long", "x" * 100_000)
    run(program("kvctl"), "-s", server.url("tcp"), "backup")
    server.stop()
    made = set(re.findall(r"^\d+ +(\w+)\(", (folder / "trace").read_text(), re.M))
    assert {"memfd_create", "sched_setaffinity"} <= made <= allowed


def test_the_units_settings_fit_its_folders_and_let_its_group_in(root, unit, serve):
    command = shlex.split(values(unit, "ExecStart")[0])
    assert command[:2] == ["/usr/bin/kvserver", "--config"]
    shown = run(f"{root}{command[0]}", "--print-config", "--config", f"{root}{command[2]}").stdout
    assert f"socket = /run/{values(unit, 'RuntimeDirectory')[0]}/" in shown
    assert f"data-dir = /var/lib/{values(unit, 'StateDirectory')[0]}/" in shown
    assert f"backup-dir = /var/lib/{values(unit, 'StateDirectory')[0]}/" in shown
    assert values(unit, "LimitMEMLOCK") == ["infinity"] and not values(unit, "PrivateDevices")

    server = serve(prefix=["sh", "-c", f'umask {values(unit, "UMask")[0]}; exec "$@"', "-"])
    assert server.socket_path.stat().st_mode & 0o067 == 0o060


def manual(root, name, section):
    path = root / f"usr/share/man/man{section}/{name}.{section}"
    shown = run("groff", "-man", "-Tascii", "-P-cbou", "-rLL=2000n", "-ww", path)
    assert not shown.stderr
    return " ".join(shown.stdout.split())


@pytest.mark.parametrize("name", ["kvserver", "kvctl", "kvbench"])
def test_a_manual_page_has_every_line_of_the_help(root, name):
    page = manual(root, name, 1)
    lines = run(program(name), "--help").stdout.removeprefix("Usage:").splitlines()
    if name == "kvctl":
        lines += re.findall(r"^ +--.*", run(program(name), "help", "put").stdout, re.M)
    assert [line for line in lines if " ".join(line.rstrip(":").split()) not in page] == []


def test_the_librarys_page_has_every_function_under_its_name(root):
    page = manual(root, "rdmakv", 3)
    header = (ROOT / "include/rdmakv.h").read_text()
    declarations = re.findall(r"^RKV_API ([^(]*?(\w+)\([^;]*;)", header, re.M)
    assert len(declarations) > 20
    for declaration, name in declarations:
        assert " ".join(declaration.split()) in page
        assert (root / f"usr/share/man/man3/{name}.3").exists()
