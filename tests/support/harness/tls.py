"""Certificates, made with the openssl command."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from .process import run

TLS_OPTIONS = ("tls_ca_file", "tls_cert_file", "tls_key_file", "tls_server_name")
_EC = ("ec", "-pkeyopt", "ec_paramgen_curve:prime256v1")


@dataclass(frozen=True)
class Identity:
    cert: Path
    key: Path

    @property
    def options(self) -> dict[str, Path]:
        """Of a server, or of the Python client."""
        return {"tls_cert_file": self.cert, "tls_key_file": self.key}


class Authority:
    """A root, or with `parent` an intermediate one."""

    def __init__(self, folder: Path, parent: "Authority | None" = None) -> None:
        folder.mkdir(parents=True)
        self.folder = folder
        self.cert, self.key = folder / "ca.pem", folder / "ca.key"
        signer = ("-CA", parent.cert, "-CAkey", parent.key) if parent else ()
        files = ("-subj", f"/CN={folder.name}", "-out", self.cert, "-keyout", self.key)
        run("openssl", "req", "-x509", "-newkey", *_EC, "-nodes", "-days", 2, *files, *signer)

    def issue(
        self, name: str, hosts: str = "IP:127.0.0.1", days: int = 2, rsa: bool = False
    ) -> Identity:
        """With `days` below 0, one that has expired."""
        made = Identity(self.folder / f"{name}.pem", self.folder / f"{name}.key")
        request = self.folder / f"{name}.csr"
        kind = ("-newkey", *(("rsa:2048",) if rsa else _EC), "-nodes")
        names = ("-subj", f"/O={name}", "-addext", f"subjectAltName={hosts}")
        run("openssl", "req", *kind, *names, "-keyout", made.key, "-out", request)
        signer = ("-CA", self.cert, "-CAkey", self.key, "-copy_extensions", "copy")
        run("openssl", "x509", "-req", "-in", request, *signer, "-days", days, "-out", made.cert)
        return made

    def flags(self, identity: Identity | None = None) -> list[object]:
        """For kvctl or kvbench, which then trust it."""
        own = ("--tls-cert-file", identity.cert, "--tls-key-file", identity.key) if identity else ()
        return ["--tls-ca-file", self.cert, *own]

    def prefix(self, identity: Identity | None = None) -> list[str]:
        """The same for a Client, by its environment."""
        options = {"tls_ca_file": self.cert, **(identity.options if identity else {})}
        return ["env", *(f"RDMAKV_{name.upper()}={path}" for name, path in options.items())]

    def context(self, identity: Identity | None = None) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.cert)
        if identity:
            context.load_cert_chain(identity.cert, identity.key)
        return context
