"""Certificates and keys as people save them: each works, or is refused with the cause."""

import base64
import os
import textwrap

import pytest

from harness import Authority, kvctl, run


@pytest.fixture
def chain(authority, folder):
    """The texts of a server's certificate, of the intermediate one above it, and of its key."""
    middle = Authority(folder / "middle", authority)
    leaf = middle.issue("server")
    return leaf.cert.read_text(), middle.cert.read_text(), leaf.key.read_text()


@pytest.fixture
def save(folder):
    def save(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return save


def convert(save, command, text, *flags):
    out = save("converted", "")
    run("openssl", command, "-in", save("original", text), "-out", out, *flags)
    return out.read_bytes()


def test_tls_files_in_every_usual_form_work(serve, authority, chain, save):
    leaf, middle, key = chain
    root = authority.cert.read_text()

    def windows(text):
        return "\ufeff" + text.replace("\n", "\r\n")

    forms = {
        "from Windows": (windows(leaf + middle), windows(key), windows(root)),
        "with no last newline": ((leaf + middle).strip(), key.strip(), root.strip()),
        "with remarks": (
            f"subject=x\n{leaf}\n# Issuer\n{middle}\n\n",
            f"Bag\n{key}",
            f"# CA\n{root}end",
        ),
        "root first": (root + middle + leaf, key, root),
        "all in one": (key + leaf + middle, None, root),
        "the intermediate as authority": (leaf, convert(save, "ec", key), middle),
        "DER": tuple(
            convert(save, command, text, "-outform", "der")
            for command, text in (("x509", leaf), ("pkey", key), ("x509", middle))
        ),
        "PKCS #12": (
            convert(save, "pkcs12", key + leaf + middle, "-export", "-passout", "pass:"),
            None,
            root,
        ),
    }
    for form, (cert, own_key, trusted) in forms.items():
        files = {
            "tls_cert_file": save("cert", cert),
            "tls_key_file": own_key and save("key", own_key),
        }
        server = serve(**files, threads=1)
        done = kvctl(server.url("tls"), "--tls-ca-file", save("ca", trusted), "ping")
        assert done.returncode == 0, (form, done.stderr)
        server.stop()


def test_tls_files_that_will_not_do_are_named(serve, authority, chain, save, folder):
    leaf, middle, key = chain
    other = authority.issue("other", rsa=True)
    locked = ("-aes256", "-passout", "pass:phrase")
    forms = [
        ("", key, "is empty"),
        (key, leaf, "holds no certificate, only a private key"),
        (leaf, leaf, "holds no private key, only a certificate"),
        (leaf, None, "give a key file too"),
        (leaf, other.key.read_text(), "is not that of a certificate in"),
        (leaf, convert(save, "pkey", key, *locked), "needs a passphrase"),
        (leaf, convert(save, "ec", key, *locked), "needs a passphrase"),
        (convert(save, "pkcs12", key + leaf, "-export", *locked[1:]), None, "without a passphrase"),
        (leaf, convert(save, "pkey", key, "-pubout"), "holds no private key"),
        (other.cert.with_suffix(".csr").read_text(), key, "holds no certificate"),
        (leaf.encode("utf-16"), key, "PEM in ASCII or UTF-8"),
        (base64.b64encode(leaf.encode()), key, "holds no certificate"),
        (textwrap.indent(leaf, "    "), key, "not indented"),
        (leaf + middle[:300], key, "only 1 of the 2 certificates"),
        (leaf.strip() + middle, key, "of the 2 certificates"),
    ]
    for cert, own_key, cause in forms:
        files = {
            "tls_cert_file": save("cert", cert),
            "tls_key_file": own_key and save("key", own_key),
        }
        log = serve(start=False, **files).fail_to_start(2)
        assert cause in log and str(folder) in log and key.splitlines()[1] not in log

    server = serve(**other.options)
    os.mkfifo(folder / "pipe")
    for path, cause in [
        (folder / "absent", "No such file"),
        (folder, "not a regular file"),
        (folder / "pipe", "not a regular file"),
        (other.key, "only a private key"),
        (save("long", bytes(5 << 20)), "over 4 MiB"),
    ]:
        said = kvctl(server.url("tls"), "--tls-ca-file", path, "ping").stderr.decode()
        assert cause in said and str(path) in said
