"""What a worker VM may read and write of its host. No guest is booted here."""

import json
import os
import subprocess
import sys

import pytest

from dsec.cluster.worker import outfit

_READ = """
import json, sys
from pathlib import Path
from dsec.cluster.worker import view
from dsec.cluster.worker.syscalls import mount
from dsec.plan import Mount

root, install, *paths = map(Path, sys.argv[1:])
mount("tmpfs", root, Mount.NONE)
view.show(root, sorted([install, *view.installed_folders()]), reader=1_900_065_538)
view.check_readable(root, [sys.executable, view.__file__])
view.seal(root)

def outcome(path, mode):
    try:
        view.inside(root, path).open(mode).close()
    except OSError as error:
        return type(error).__name__
    return "opened"

print(json.dumps([[outcome(path, mode) for mode in "ra"] for path in paths]))
"""

_WRITE = """
import ctypes, os, struct
from dsec.cluster.worker.sharing import allow_only_plain_files

libc, HERE, OPENAT2, WHITEOUT = ctypes.CDLL(None), -100, 437, 4

allow_only_plain_files()
os.mkdir("folder")
os.close(os.open("draft", os.O_CREAT, 0o600))
os.rename("draft", "folder/file")
for attempt in (
    lambda: os.symlink("../token", "link"),
    lambda: os.mkfifo("pipe"),
    lambda: os.open("setuid", os.O_CREAT, 0o4755),
    lambda: os.open("setgid", os.O_CREAT, 0o2755),
    lambda: os.chmod(".", 0o777),
    lambda: os.chown(".", os.geteuid(), -1),
):
    try:
        attempt()
    except PermissionError:
        print("refused")
libc.syscall(OPENAT2, HERE, b"hidden", struct.pack("3Q", os.O_CREAT, 0o4755, 0), ctypes.c_long(24))
libc.renameat2(HERE, b"folder/file", HERE, b"moved", WHITEOUT)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting takes CAP_SYS_ADMIN")
def test_root_reads_only_public_files_of_the_folders_that_are_shown_and_writes_none(tmp_path):
    install, root = tmp_path / "in:st,all", tmp_path / "scratch" / "root"
    modes = {"public": 0o666, "secret": 0o600, "for-group": 0o640, "closed/public": 0o644}
    files = {install / name: mode for name, mode in modes.items()} | {tmp_path / "beside": 0o644}
    for folder, mode in ((install, 0o755), (install / "closed", 0o700), (root, 0o755)):
        folder.mkdir(mode, parents=True)
    for path, mode in files.items():
        path.touch()
        path.chmod(mode)
    command = ["unshare", "--mount", sys.executable, "-P", "-c", _READ, root, install, *files]
    outcomes = json.loads(subprocess.check_output([*command, "/etc/passwd", "/etc/shadow"]))
    denied, absent = "PermissionError", "FileNotFoundError"
    reads, writes = zip(*outcomes, strict=True)
    assert reads == ("opened", denied, denied, denied, absent, "opened", denied)
    assert "opened" not in writes


def test_virtiofsd_can_make_only_folders_and_plain_files(tmp_path):
    said = subprocess.check_output([sys.executable, "-c", _WRITE], cwd=tmp_path, text=True)
    assert said.split() == ["refused"] * 6
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "folder"]


def test_no_entry_of_pythonpath_stands_for_the_whole_host(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":.:src:/:/usr/..:/opt/libs")
    assert outfit.python_variables()["PYTHONPATH"] == "/opt/libs"
