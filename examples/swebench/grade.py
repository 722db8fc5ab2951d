#!/usr/bin/env python3
"""Grades one patch, in a fresh sandbox on the instance's own stack. The result is 1 or 0.

Of the patch, only changes to the row's `sources` are applied, so the tests and all that configures
them are the original ones. The patched code does run in the tests' own process, as in SWE-bench:
a patch that is written to forge their log can't be told from a fix.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

LOGS = Path("/logs")


def run_logged(log: str, command: list[str], stdin: str = "") -> bool:
    with open(LOGS / log, "w") as file:
        done = subprocess.run(command, input=stdin, stdout=file, stderr=file, text=True)
    return done.returncode == 0


def is_resolved(row: dict) -> bool:
    os.chdir(row["repository"])
    only = [f"--include={path}" for path in row["sources"]]
    apply = ["git", "apply", "--verbose", *only]
    if row["patch"] and not run_logged("patch.log", apply, row["patch"]):
        return False
    succeeded = run_logged("tests.log", ["sh", "-c", row["test_command"]])
    # By name, since code that exits at once, with status 0, has passed nothing.
    lines = (LOGS / "tests.log").read_text(errors="replace").splitlines()
    return succeeded and all(f"PASSED {test}" in lines for test in row["must_pass"])


def main() -> None:
    if os.getppid() != 1 or not os.environ.get("DSEC_INPUT", "").startswith("/run/dsec/"):
        sys.exit("grade.py runs only inside a sandbox")
    LOGS.mkdir(exist_ok=True)
    reward = int(is_resolved(json.loads(Path(os.environ["DSEC_INPUT"]).read_text())))
    # Nothing of the patch's may be left to write after this.
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    result = Path(os.environ["DSEC_RESULT"])
    result.unlink(missing_ok=True)
    result.write_text(str(reward))


if __name__ == "__main__":
    main()
