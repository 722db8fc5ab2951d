"""Who a test's commands run as, and where that user finds DSec installed."""

import os
import pwd
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import dsec
import libdsec

BIN = Path(sysconfig.get_path("scripts"))


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    commands: Path = BIN

    @classmethod
    def named(cls, name, commands=BIN):
        entry = pwd.getpwnam(name)
        return cls(name, entry.pw_uid, entry.pw_gid, commands)

    @property
    def is_current(self):
        return self.uid == os.geteuid()

    @property
    def popen_arguments(self):
        return {} if self.is_current else {"user": self.uid, "group": self.gid, "extra_groups": []}


def current_account():
    return Account(pwd.getpwuid(os.geteuid()).pw_name, os.geteuid(), os.getegid())


def public_bin(spare_folder):
    """DSec's commands for any user: those under test, or a copy if the clone is private."""
    check = subprocess.run(
        ["/bin/sh", "-c", '"$0" -c "import dsec.api, libdsec"', BIN / "python"],
        cwd="/",
        capture_output=True,
        **Account.named("nobody").popen_arguments,
    )
    return BIN if check.returncode == 0 else _copy_install(spare_folder)


def _copy_install(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True, umask=0o022)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    unwanted = shutil.ignore_patterns("__editable__*", "mypy*", "faker", "hypothesis")
    shutil.copytree(sysconfig.get_path("purelib"), packages, ignore=unwanted, dirs_exist_ok=True)
    for package in (dsec, libdsec):
        shutil.copytree(package.__path__[0], packages / package.__name__, dirs_exist_ok=True)
    for script in BIN.glob("d*"):
        copy = Path(shutil.copy(script, folder / "bin"))
        copy.write_text(script.read_text().replace(str(BIN), str(folder / "bin")))
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder / "bin"
