"""A real etcd."""

import signal
import subprocess
from pathlib import Path

from .network import Host, Network
from .ports import free_ports
from .process import PATIENCE_S, run, wait_until

USER, PASSWORD = "rdmakv", "a password for tests"


class EtcdMember:
    def __init__(self, folder: Path, host: Host, scheme: str, ports: list[int]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.name, self.machine, self.port = folder.name, host, ports[0]
        self.url = f"{scheme}://{host.address}:{ports[0]}"
        self.peer_url = f"http://{host.address}:{ports[1]}"
        self.log_path = folder / "log"
        self.flags: dict[str, object] = {
            "name": self.name,
            "data-dir": folder / "data",
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": self.peer_url,
            "initial-advertise-peer-urls": self.peer_url,
        }
        self.process: subprocess.Popen[bytes] | None = None

    @property
    def log(self) -> str:
        """Of the latest start."""
        return self.log_path.read_text(errors="replace")

    def start(self) -> None:
        """Does not wait, since it is ready only once it has a quorum."""
        assert not self.process, "it is already running"
        flags = (f"--{name}={value}" for name, value in self.flags.items())
        # Debian's build refuses to start on arm64 without this.
        command = ["env", "ETCD_UNSUPPORTED_ARCH=arm64", "etcd", *flags]
        self.process = self.machine.spawn(command, self.log_path)

    def is_ready(self) -> bool:
        assert self.process and self.process.poll() is None, f"etcd has ended:\n{self.log}"
        return "serving" in self.log.partition("ready to serve client requests")[2]

    def kill(self) -> None:
        if process := self.process:
            self.process = None
            process.kill()
            process.wait(PATIENCE_S)

    def freeze(self) -> None:
        assert self.process
        self.machine.freeze(self.process)

    def thaw(self) -> None:
        assert self.process
        self.process.send_signal(signal.SIGCONT)


class Etcd:
    """`options` are the flags with which a kvserver reaches it. With `tls` it also demands a
    certificate, and with `auth` a user, who may touch /rdmakv/ alone.

    Its shortest lease is 1.5 times `election_ms`, rounded up to whole seconds."""

    def __init__(
        self,
        folder: Path,
        members: int = 1,
        *,
        network: Network | None = None,
        tls: bool = False,
        auth: bool = False,
        election_ms: int = 600,
        ports: list[int] | None = None,  # two for each member
    ) -> None:
        self.folder, self.network = folder, network or Network()
        ports = ports or free_ports(2 * members)
        scheme = "https" if tls else "http"
        self.members = [
            EtcdMember(folder / f"etcd{n}", self.network.add_host(), scheme, ports[2 * n :])
            for n in range(members)
        ]
        self.endpoints = ",".join(member.url for member in self.members)
        self.options: dict[str, object] = {"etcd": self.endpoints}
        self._ctl_flags: list[str] = []
        self._wants_auth = auth
        flags: dict[str, object] = {
            "initial-cluster": ",".join(f"{m.name}={m.peer_url}" for m in self.members),
            "election-timeout": election_ms,
            "heartbeat-interval": election_ms // 10,
            "pre-vote": "true",
            "bcrypt-cost": 4,
            **(self._make_certificates() if tls else {}),
        }
        for member in self.members:
            member.flags.update(flags)

    def _make_certificates(self) -> dict[str, object]:
        def make(name: str, *more: object) -> tuple[Path, Path]:
            cert, key = self.folder / f"{name}.pem", self.folder / f"{name}.key"
            kind = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2".split()
            # With authentication on, etcd's gateway refuses a certificate that has a common name.
            names = ("-subj", f"/O=rdmakv tests/OU={name}", "-out", cert, "-keyout", key)
            run("openssl", "req", "-x509", *kind, *names, *more)
            return cert, key

        ca, ca_key = make("ca")
        signed = ("-CA", ca, "-CAkey", ca_key, "-addext", "basicConstraints=CA:FALSE")
        addresses = ",".join({f"IP:{member.machine.address}" for member in self.members})
        server, server_key = make("server", *signed, "-addext", f"subjectAltName={addresses}")
        cert, key = make("client", *signed)
        self.options.update(etcd_ca_file=ca, etcd_cert_file=cert, etcd_key_file=key)
        self._ctl_flags += [f"--cacert={ca}", f"--cert={cert}", f"--key={key}"]
        return {
            "cert-file": server,
            "key-file": server_key,
            "trusted-ca-file": ca,
            "client-cert-auth": "true",
        }

    def _enable_auth(self) -> None:
        for user in ("root", USER):
            self.ctl("user", "add", f"{user}:{PASSWORD}")
            self.ctl("role", "add", user)
            self.ctl("user", "grant-role", user, user)
        self.ctl("role", "grant-permission", USER, "--prefix=true", "readwrite", "/rdmakv/")
        self.ctl("auth", "enable")
        path = self.folder / "password"
        path.touch(0o600)
        path.write_text(PASSWORD + "\n")
        self.options.update(etcd_user=USER, etcd_password_file=path)
        self._ctl_flags.append(f"--user=root:{PASSWORD}")

    def ctl(self, *words: object) -> str:
        """The output of etcdctl, as etcd's root."""
        patience = (f"--{kind}-timeout={PATIENCE_S / 2}s" for kind in ("dial", "command"))
        flags = (f"--endpoints={self.endpoints}", *patience, *self._ctl_flags)
        return self.network.here.run("etcdctl", *flags, *words).stdout

    def start(self) -> "Etcd":
        """Starts the members that are not running, and waits for all."""
        for member in self.members:
            if not member.process:
                member.start()
        wait_until(lambda: all(member.is_ready() for member in self.members), "etcd is ready")
        if self._wants_auth:
            self._wants_auth = False
            self._enable_auth()
        return self

    def kill(self) -> None:
        for member in self.members:
            member.kill()

    @property
    def hosts(self) -> list[Host]:
        return [member.machine for member in self.members]
