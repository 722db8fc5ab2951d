"""Fixtures for tests that type commands at real daemons. `support/cluster.py` has the verbs.

    def test_a_task_runs(cluster):
        assert cluster.finish("--wrap 'echo hello'")["stdout"] == "hello\\n"

A failed test shows what the daemons logged, and a traceback there fails a test that would pass.
"""

import os
import signal
from contextlib import ExitStack

import pytest

from dsec import api
from tests.support.accounts import Account, current_account, public_bin
from tests.support.cluster import Cluster
from tests.support.clusters import fail_on_traceback, private_cluster, public_folder
from tests.support.logs import LogWatch
from tests.support.stores import S3
from tests.support.swift import swift
from tests.support.terminal import Terminal
from tests.support.waiting import TIME_SCALE, wait_until

# /dev/kvm may exist where guests don't run on it.
os.environ.setdefault("DSEC_VM_ACCEL", "tcg")
# A shell's background job ignores Ctrl-C, and so would every program that a test sends it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

_LOG_WATCHES = pytest.StashKey[list[LogWatch]]()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _is_slow_case(item):
            item.add_marker(pytest.mark.slow)
    # These mostly wait, which costs nothing while the other tests run.
    items.sort(key=lambda item: item.path.name != "test_against_slurm.py")
    for item in items if TIME_SCALE != 1 else ():
        own = item.get_closest_marker("timeout")
        timeout_s = float(own.args[0] if own else config.getini("timeout"))
        item.add_marker(pytest.mark.timeout(timeout_s * TIME_SCALE), append=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    for watch in item.stash.get(_LOG_WATCHES, []):
        fail_on_traceback(watch)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    for watch in item.stash.get(_LOG_WATCHES, []) if report.failed else ():
        report.sections += [(str(path), tail) for path, tail in watch.tails()]
    return report


def _is_slow_case(item):
    if item.get_closest_marker("long_form"):
        return not any(item.callspec.id in mark.args for mark in item.iter_markers("short_form"))
    return any(item.callspec.id not in mark.args for mark in item.iter_markers("slow_but"))


def _watch_logs(request, home):
    request.node.stash.setdefault(_LOG_WATCHES, []).append(LogWatch(home))


@pytest.fixture(scope="session")
def shared_cluster():
    """For fixtures of a wider scope than one test. Tests use `cluster`."""
    with private_cluster(current_account()) as cluster:
        cluster.up("--cpus 4 --mem 8G")
        yield cluster


@pytest.fixture
def cluster(request, shared_cluster):
    """An empty folder, and an idle cluster of one node with 4 CPUs and 8G.

    All tests share its history. One that kills daemons or drains the node uses `new_cluster`.
    """
    yield from _borrow(request, shared_cluster)


@pytest.fixture(scope="session")
def shared_rootless_cluster(ordinary_user):
    with private_cluster(ordinary_user) as cluster:
        cluster.up("--cpus 4 --mem 8G")
        yield cluster


@pytest.fixture
def rootless_cluster(request, shared_rootless_cluster):
    """Like `cluster`, but it and its terminal belong to an ordinary user."""
    yield from _borrow(request, shared_rootless_cluster)


def _borrow(request, shared_cluster):
    _watch_logs(request, shared_cluster.home)
    with public_folder(shared_cluster.account) as folder:
        cluster = Cluster(shared_cluster.home, folder, shared_cluster.account)
        yield cluster
        cluster.close()
        if not (cluster.pid("dsecctld") and cluster.pid("node1")):
            cluster.up()
            pytest.fail("a daemon of the shared cluster ended during this test")
        if jobs := {str(entry.job_id) for entry in cluster.call(api.QUEUE, api.TaskFilter())}:
            cluster.call(api.STEER, api.Steering(action="cancel", ids=tuple(jobs)))
            wait_until(lambda: not cluster.call(api.QUEUE, api.TaskFilter()), "an empty queue")


@pytest.fixture
def new_cluster(request):
    """Makes clusters of the test's own. `config` is the text of dsec.toml, `user` an `Account`."""
    with ExitStack() as stack:

        def make(nodes=1, cpus=4, mem="8G", config=None, user=None, start=True):
            cluster = stack.enter_context(private_cluster(user or current_account(), config))
            _watch_logs(request, cluster.home)
            if start:
                sizes = {"--nodes": nodes, "--cpus": cpus, "--mem": mem}
                cluster.up(" ".join(f"{flag} {value}" for flag, value in sizes.items() if value))
            return cluster

        yield make


@pytest.fixture
def new_terminal():
    """Makes terminals, each in an empty folder: of another `user`, or at `cluster`, or both."""
    with ExitStack() as stack:

        def make(cluster=None, user=None):
            account = user or current_account()
            folder = stack.enter_context(public_folder(account))
            if cluster:
                terminal = Cluster(cluster.home, folder, account)
            else:
                terminal = Terminal(folder, account, DSEC_HOME=str(folder / "no-cluster"))
            stack.callback(terminal.close)
            return terminal

        yield make


@pytest.fixture(scope="session")
def s3_server():
    with public_folder(current_account()) as folder, swift(folder) as server:
        yield server


@pytest.fixture
def s3(s3_server):
    return S3(s3_server)


@pytest.fixture(scope="session")
def ordinary_user():
    """`nobody` when the tests run as root, else whoever runs them."""
    if os.geteuid() != 0:
        yield current_account()
        return
    with public_folder(current_account()) as spare:
        yield Account.named("nobody", public_bin(spare))


@pytest.fixture(scope="session")
def other_user(ordinary_user):
    """An ordinary user who is not the one that runs the tests."""
    if ordinary_user.is_current:
        pytest.skip("becoming a second user takes CAP_SETUID")
    return ordinary_user
