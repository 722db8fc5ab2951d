import subprocess
import sys

import pytest

from dsec import pidfile
from dsec.errors import Conflict

HOLD = """
import pathlib, sys
from dsec import pidfile
pidfile.claim(pathlib.Path(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def daemon(tmp_path):
    command = [sys.executable, "-c", HOLD, tmp_path / "dsecctld.pid"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


def test_a_second_daemon_is_refused_with_the_pid_of_the_first(daemon, tmp_path):
    with pytest.raises(Conflict, match=rf"dsecctld already runs .*\(pid {daemon.pid}\)"):
        pidfile.claim(tmp_path / "dsecctld.pid")


def test_a_killed_daemon_no_longer_holds_its_file(daemon, tmp_path):
    assert pidfile.holder(tmp_path / "dsecctld.pid") == daemon.pid
    daemon.kill()
    daemon.wait()
    assert pidfile.holder(tmp_path / "dsecctld.pid") is None


def test_a_missing_file_has_no_holder(tmp_path):
    assert pidfile.holder(tmp_path / "dsecctld.pid") is None
