"""The examples of the README and the guides work as they are pasted.

A page's examples go to one shell, in order. The pages share a home directory, so that none may trip
over what another has left. They have a network namespace to themselves, with only loopback."""

import contextlib
import os
import signal
import subprocess

from pages import examples

from harness import PATIENCE_S
from harness.process import BUILD, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]


def paste(script, home):
    """Then it stops what the script has left running, as a reader would."""
    own = {"HOME": str(home), "XDG_RUNTIME_DIR": str(home), "PYTHONPATH": str(BUILD / "python")}
    own["ETCD_UNSUPPORTED_ARCH"] = "arm64"  # without which Debian's etcd does not start there
    clients = f"{os.environ['RKV_REDIS_CLIENTS']}/bin"
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(("XDG", "RDMAKV"))
    }
    (home / "script").write_text(f"ip link set lo up\n{script}\nkill $(jobs -rp) || true\nwait\n")
    alone = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    with (home / "output").open("w") as output:
        shell = subprocess.Popen(
            [*alone, "bash", "-ex", "-o", "pipefail", "script"],
            cwd=home,
            env=kept | own | {"PATH": f"{BUILD}/bin:{clients}:{os.environ['PATH']}"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        shell.wait(PATIENCE_S)
    except subprocess.TimeoutExpired:
        pass
    finally:
        if shell.returncode != 0:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    return shell.wait(), (home / "output").read_text(errors="replace")


def script_of(page):
    return "".join(
        example.text
        if example.language == "sh"
        else f"python3 - <<'PYTHON'\n{example.text}PYTHON\n"
        for example in examples(page)
    )


def test_an_example_that_fails_is_noticed(folder):
    (folder / "page.md").write_text("```sh\ntrue\n```\n```python\nraise OSError('no')\n```\n")
    status, output = paste(script_of(folder / "page.md"), folder)
    assert status == 1
    assert "OSError: no" in output


def test_the_examples_work_one_page_after_another(folder):
    (folder / "build").symlink_to(BUILD)
    for page in PAGES:
        assert examples(page), f"{page.name} has no example that is run"
        status, output = paste(script_of(page), folder)
        assert status == 0, f"{page.name}:\n{output[-6000:]}"
