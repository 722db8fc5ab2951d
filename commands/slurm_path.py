"""`dsec slurm-path`: a folder of scripts with Slurm's names, each of which runs this install."""

import hashlib
import os
import shlex
import sys
import sysconfig
import tempfile
from pathlib import Path

import click

from dsec.errors import DSecError

# They are no console scripts, which would hide a real Slurm from whoever installs DSec.
ENTRY_POINTS = "dsec.slurm"


@click.command("slurm-path")
def slurm_path() -> None:
    """Print the folder with sbatch, srun, squeue, sacct, scancel, sinfo and scontrol for DSec.

    Example: export PATH="$(dsec slurm-path):$PATH"
    """
    scripts, failures = _scripts(), []
    for folder in _places():
        try:
            _fill(folder, scripts)
        except OSError as error:
            failures.append(f"{folder} ({error.strerror})")
        else:
            click.echo(folder)
            return
    raise DSecError(f"can't write {' or '.join(failures)}; set XDG_DATA_HOME to a folder of yours")


def _scripts() -> dict[str, bytes]:
    from importlib.metadata import entry_points  # Slow to load, and `dsec up` has no use for it.

    # With -P, no module in the user's folder takes the place of one of DSec's.
    return {
        point.name: os.fsencode(
            f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -P"
            f" -c 'import {point.module} as m; m.{point.attr}()' \"$@\"\n"
        )
        for point in entry_points(group=ENTRY_POINTS)
    }


def _places() -> list[Path]:
    """In the install, for all its users. Else the user's own, apart for each Python."""
    own = Path(os.path.expanduser(os.environ.get("XDG_DATA_HOME") or "~/.local/share")).absolute()
    python = hashlib.sha256(os.fsencode(sys.executable)).hexdigest()[:8]
    return [Path(sysconfig.get_path("data"), "share/dsec/slurm"), own / f"dsec/slurm-{python}"]


def _fill(folder: Path, scripts: dict[str, bytes]) -> None:
    for name, script in scripts.items():
        path = folder / name
        if path.exists() and path.read_bytes() == script:
            continue
        folder.mkdir(parents=True, exist_ok=True)
        # Another shell may be running the old one, or starting at the same moment.
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".", delete=False) as file:
            file.write(script)
        os.chmod(file.name, 0o755)
        os.replace(file.name, path)
