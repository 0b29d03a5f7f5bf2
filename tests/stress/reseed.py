"""reseed.py BUILD SECONDS: runs each seeded test with fresh seeds, for that long or else once."""

import json
import os
import secrets
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

RUN_TIMEOUT_S = 3600


def seeded_tests(build: str) -> list[dict[str, Any]]:
    command = ["ctest", "--test-dir", build, "-L", "^native$", "--show-only=json-v1"]
    tests = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["tests"]
    # A mutant must fail, and is sure to only with the seed that it was tried with.
    return [
        test
        for test in tests
        if "mutant" not in test["name"]
        and "command" in test
        and b"RKV_SEED" in Path(test["command"][0]).read_bytes()
    ]


def run_once(test: dict[str, Any]) -> None:
    properties = {each["name"]: each["value"] for each in test["properties"]}
    settings = [*properties.get("ENVIRONMENT", []), f"RKV_SEED={secrets.randbits(31)}"]
    settings.append(f"RKV_ROUNDS={os.environ['RKV_ROUNDS']}")
    command = ["timeout", str(RUN_TIMEOUT_S), "env", *settings, *test["command"]]
    done = subprocess.run(
        command,
        cwd=properties["WORKING_DIRECTORY"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        sys.exit(f"{done.stdout[-4000:]}\nStatus {done.returncode} from: {shlex.join(command)}")


def main(build: str, seconds: float) -> None:
    tests = seeded_tests(build)
    if not tests:
        sys.exit("no test reads RKV_SEED")
    for test in tests:
        end = time.monotonic() + seconds
        runs = 0
        while runs == 0 or time.monotonic() < end:
            run_once(test)
            runs += 1
        print(f"{test['name']}: passed with {runs} fresh seeds", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
