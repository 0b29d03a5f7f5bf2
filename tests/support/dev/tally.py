"""Sums up the reports in a folder. Each suite that began has NAME.log, and NAME.ok if it passed."""

import sys
from pathlib import Path
from xml.etree import ElementTree


def main(folder: Path) -> int:
    passed = 0
    failures: list[str] = []
    for log in sorted(folder.glob("*.log")):
        suite = log.stem
        before = len(failures)
        for report in sorted(folder.glob(f"{suite}-*.xml")):
            for case in ElementTree.parse(report).iter("testcase"):
                # A test that did not run has shown nothing.
                if any(child.tag in ("failure", "error", "skipped") for child in case):
                    failures.append(f"{suite}: {case.get('name')}")
                else:
                    passed += 1
        if len(failures) == before and not log.with_suffix(".ok").exists():
            failures.append(f"{suite}: did not run to its end; see {log}")
    for failure in failures:
        print(f"FAILED {failure}")
    print(f"{passed} passed, {len(failures)} failed")
    return 1 if failures or not passed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
