"""Runs a command beside Debian's Slurm, set up like the tests' cluster. For an enclosure.

Usage: real_slurm.py FOLDER FEATURES COMMAND...
Slurm's `sacct` needs slurmdbd, and that needs MariaDB.
"""

import getpass
import socket
import subprocess
import sys
from pathlib import Path

from benchmarks.harness.timing import run, wait_until
from benchmarks.peers import slurm

SITE = """\
SelectTypeParameters=CR_CPU_Memory
DefMemPerNode=1024
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={folder}/munge.sock
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=8192 Features=FEATURES
PartitionName=main Nodes=node1 Default=YES State=UP
PartitionName=short Nodes=node1 MaxTime=90 State=UP
"""
ACCOUNTING = """\
DbdHost=localhost
DbdAddr=127.0.0.1
SlurmUser={user}
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=EnableIPv6
PidFile={folder}/slurmdbd.pid
DebugLevel=fatal
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
"""
_MARIADB_PORT, _SLURMDBD_PORT = 3306, 6819


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _start_accounting(folder):
    user = getpass.getuser()
    (folder / "mariadb").mkdir()
    # With no grant tables it needs no installation, and only the enclosure can reach it.
    options = [f"--datadir={folder}/mariadb", f"--socket={folder}/mariadb.sock", f"--user={user}"]
    options += ["--skip-grant-tables", "--innodb-log-file-size=8M", "--debug-no-sync"]
    subprocess.Popen(["mariadbd", "--no-defaults", *options], stdout=sys.stderr)
    wait_until(lambda: _listens(_MARIADB_PORT), "MariaDB", interval_s=0.1)
    config = folder / "slurmdbd.conf"
    config.touch(mode=0o600)
    config.write_text(ACCOUNTING.format(folder=folder, user=user))
    subprocess.Popen(["slurmdbd", "-D"], stdout=sys.stderr)
    wait_until(lambda: _listens(_SLURMDBD_PORT), "slurmdbd", interval_s=0.1)
    run(["sacctmgr", "--immediate", "add", "cluster", "bench"])


if __name__ == "__main__":
    state = Path(sys.argv[1])
    slurm.start(state, 0, SITE.replace("FEATURES", sys.argv[2]), lambda: _start_accounting(state))
    sys.exit(subprocess.call(sys.argv[3:]))
