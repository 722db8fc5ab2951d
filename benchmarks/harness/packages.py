"""Installs what a benchmark needs, if it is missing."""

import fcntl
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import click

from benchmarks.harness.timing import run

# An ordinary user's PATH lacks the folders that hold daemons.
SYSTEM_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"


class Missing(click.ClickException):
    """A package is not here, and this user can't install it."""


def need_programs(packages: Mapping[str, str]) -> None:
    """`packages` gives the Debian package of each program."""
    missing = sorted(
        {name for program, name in packages.items() if not shutil.which(program, path=SYSTEM_PATH)}
    )
    if missing:
        install_packages(missing)


def install_packages(missing: list[str]) -> None:
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise Missing(f"it needs, as root: apt-get install {' '.join(missing)}")
    click.echo(f"installing {' '.join(missing)}", err=True)
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    with open(__file__) as lock:  # Tests run side by side, and apt waits for no other.
        fcntl.flock(lock, fcntl.LOCK_EX)
        run(["apt-get", "update"], env=env)
        run(["apt-get", "install", "--yes", "--no-install-recommends", *missing], env=env)


def need_conda_program(program: str, package: str) -> Path:
    """For what Debian lacks. It is installed from conda-forge, into the user's cache."""
    if found := shutil.which(program, path=SYSTEM_PATH):
        return Path(found)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dsec-dev").expanduser()
    cache.mkdir(parents=True, exist_ok=True)
    prefix, stamp = cache / package, cache / f"{package}.installed"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists():
            if not shutil.which("micromamba"):
                raise Missing(
                    f"it needs `{program}` on PATH, or micromamba to install {package} from"
                    " conda-forge"
                )
            click.echo(f"installing {package} into {prefix}", err=True)
            shutil.rmtree(prefix, ignore_errors=True)
            channel = ("--override-channels", "--channel", "conda-forge")
            run(["micromamba", "create", "--yes", "--prefix", prefix, *channel, package])
            stamp.touch()
    return prefix / "bin" / program


def need_module(module: str, *pip_args: str) -> None:
    if not importlib.util.find_spec(module):
        click.echo(f"installing {module}", err=True)
        run([sys.executable, "-m", "pip", "install", *pip_args])
        importlib.invalidate_caches()


def libraries_of(programs: Iterable[str | Path]) -> list[str]:
    """The paths of those that they load."""
    return re.findall(r"(/\S+) \(0x", run(["ldd", *programs]))
