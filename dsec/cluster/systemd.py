"""Under systemd on cgroup v2, a process may manage only the cgroup that was delegated to it."""

import os
import pwd
import shutil
import subprocess
from functools import cache
from pathlib import Path

# As long as systemd's own clients wait for the bus.
_ANSWER_TIMEOUT_S = 25


def in_own_scope(command: list[str], description: str) -> list[str]:
    """`command`, alone in a delegated cgroup where systemd gives one. Its pid stays the same."""
    if not _gives_scopes():
        return command
    return [*_scope_prefix(), f"--description={description}", "--", *command]


def stops_at_logout() -> bool:
    """A user's scopes end with that user's last login, unless lingering is enabled."""
    if os.geteuid() == 0 or not _gives_scopes():
        return False
    return not Path("/var/lib/systemd/linger", pwd.getpwuid(os.geteuid()).pw_name).exists()


def _scope_prefix() -> list[str]:
    return [
        "systemd-run",
        "--system" if os.geteuid() == 0 else "--user",
        "--scope",
        "--quiet",
        "--collect",
        "--no-ask-password",
        "--property=Delegate=yes",
        # Each sandbox has a limit of its own; systemd's default would cap them all together.
        "--property=TasksMax=infinity",
    ]


@cache
def _gives_scopes() -> bool:
    if not (
        Path("/run/systemd/system").is_dir()
        and Path("/sys/fs/cgroup/cgroup.controllers").exists()
        and shutil.which("systemd-run")
    ):
        return False
    try:
        subprocess.run(
            [*_scope_prefix(), "--", "/bin/sh", "-c", ":"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_ANSWER_TIMEOUT_S,
            check=True,
        )
    except subprocess.SubprocessError:
        return False
    return True
