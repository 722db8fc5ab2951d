"""What `dsec deploy` runs on a host. It is sent as text, so it uses only the standard library.

Its argument is JSON: a verb, the home or "", and the verb's arguments. Standard input holds what
the verb takes. It prints one line of JSON, or exits with a line on standard error.
"""

import fcntl
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import venv
from contextlib import suppress
from pathlib import Path
from typing import Any

_COMMAND = """\
#!{python}
import sys
from {module} import {function}
sys.exit({function}())
"""


def likeness() -> str:
    """Hosts that have the same can run each other's compiled modules."""
    return f"{platform.system()} {platform.machine()} with {sys.implementation.cache_tag}"


def look(home: Path, release: str) -> dict[str, Any]:
    nearest = next(path for path in (home, *home.parents) if path.exists())
    current = home / "current"
    return {
        "home": str(home),
        "likeness": likeness(),
        "is_writable": os.access(nearest, os.W_OK),
        "free_bytes": shutil.disk_usage(nearest).free,
        "has_controller": (home / "dsecctld.pid").exists(),
        "has_release": (home / "releases" / release / "complete").exists(),
        "current": current.readlink().name if current.is_symlink() else "",
    }


def install(home: Path, release: str, commands: dict[str, str]) -> None:
    """One that was cut short is not marked complete, and is begun again."""
    home.parent.mkdir(parents=True, exist_ok=True)
    home.mkdir(mode=0o711, exist_ok=True)
    (home / "releases").mkdir(exist_ok=True)
    _lock(home)
    folder = home / "releases" / release
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        venv.create(folder, symlinks=True)
        _unpack(next(folder.glob("lib/*/site-packages")))
        python = folder / "bin" / "python"
        for name, target in commands.items():
            module, _, function = target.partition(":")
            path = folder / "bin" / name
            path.write_text(_COMMAND.format(python=python, module=module, function=function))
            path.chmod(0o755)
        _run([python, "-I", "-c", "import dsec.dsecslurmd.main, dsec.certificates"], home)
        subprocess.run(["sync", "--file-system", folder], check=False)
        (folder / "complete").touch()
    while sys.stdin.buffer.read(1 << 20):
        pass


def join(home: Path, release: str, flags: list[str]) -> str:
    """Standard input may hold new credentials."""
    folder = home / "releases" / release / "bin"
    descriptor = os.memfd_create("credentials")
    os.fchmod(descriptor, 0o600)
    if os.write(descriptor, sys.stdin.buffer.read()):
        flags = [*flags, f"/proc/self/fd/{descriptor}"]
    return _run([folder / "python", "-I", folder / "dsec", "join", *flags], home, descriptor)


def settle(home: Path, release: str) -> None:
    """Make it the current one. Keep the one before, and any that a process was started from."""
    _lock(home)
    current, draft = home / "current", home / "current.new"
    before = current.readlink().name if current.is_symlink() else ""
    if before == release:
        return
    draft.unlink(missing_ok=True)
    draft.symlink_to(f"releases/{release}")
    draft.replace(current)
    running = b""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            running += (process / "cmdline").read_bytes()
            running += os.fsencode((process / "exe").readlink())
    for folder in (home / "releases").iterdir():
        if folder.name not in (release, before) and bytes(folder) not in running:
            (folder / "complete").unlink(missing_ok=True)
            shutil.rmtree(folder)


def _unpack(folder: Path) -> None:
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|gz") as archive:
        for entry in archive:
            path, source = folder / entry.name, archive.extractfile(entry)
            assert source
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source.read())
            path.chmod(0o755 if entry.mode & 0o100 else 0o644)


def _lock(home: Path) -> None:
    """Against another `dsec deploy`, until this process ends."""
    fcntl.flock(os.open(home / "releases", os.O_RDONLY), fcntl.LOCK_EX)


def _run(command: list[Any], home: Path, *descriptors: int) -> str:
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        cwd="/",
        env={**os.environ, "DSEC_HOME": str(home)},
        pass_fds=descriptors,
        errors="replace",
    )
    if done.returncode:
        sys.exit(done.stderr.strip() or f"{command[0]} exited with {done.returncode}")
    return done.stdout


def _home(chosen: str) -> Path:
    """As `dsec.home.own_home`."""
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    usual = "/var/lib/dsec" if os.geteuid() == 0 else state / "dsec"
    return Path(chosen or os.environ.get("DSEC_HOME") or usual).expanduser().resolve()


if __name__ == "__main__":
    os.umask(0o022)
    verb, chosen, *arguments = json.loads(sys.argv[1])
    try:
        print("\n" + json.dumps(globals()[verb](_home(chosen), *arguments)))
    except OSError as error:
        sys.exit(f"can't {verb}: {error}")
