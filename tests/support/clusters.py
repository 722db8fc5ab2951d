"""Makes clusters for fixtures, and checks them at their end."""

import os
import shutil
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from dsec.home import Home
from tests.support.cluster import Cluster
from tests.support.databases import with_database
from tests.support.logs import LogWatch


def fail_on_traceback(watch):
    if found := watch.tracebacks():
        pytest.fail("a daemon logged a traceback\n" + "\n".join(found), pytrace=False)


@contextmanager
def public_folder(account):
    """Not `tmp_path`, which no other user can enter, and which may be in memory."""
    path = Path(tempfile.mkdtemp(prefix="dsec-test-", dir="/var/tmp"))
    path.chmod(0o755)
    os.chown(path, account.uid, account.gid)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def private_cluster(account, config=None, within=nullcontext):
    """Not yet started. At the end it is stopped, and must have left nothing.

    `config` is the text of dsec.toml, and its commands start in the context that `within` makes.
    """
    with public_folder(account) as parent, public_folder(account) as folder:
        cluster = Cluster(Home(parent / "home"), folder, account)
        cluster.within = within
        if (config := with_database(config)) is not None:
            cluster.run('mkdir -m 711 "$DSEC_HOME"; cat >"$DSEC_HOME/dsec.toml"', stdin=config)
        try:
            yield cluster
        finally:
            cluster.close()
            watch = LogWatch(cluster.home)
            cluster.down("--force")
        fail_on_traceback(watch)
        assert not (left := cluster.leftovers()), "\n".join(left)
