"""Ends a daemon, gently or not, and brings it back as its user would."""

import os
import signal
from typing import NamedTuple

import click

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.timing import wait_until
from dsec import pidfile

NODE = "node1"


class Restart(NamedTuple):
    daemon: str
    number: signal.Signals

    def __str__(self) -> str:
        return f"{self.daemon} by {self.number.name}"


DAEMONS = "dsecctld", "dsecslurmd"
KILLS = [Restart(daemon, signal.SIGKILL) for daemon in DAEMONS]
RESTARTS = [*KILLS, *(kill._replace(number=signal.SIGTERM) for kill in KILLS)]


def _pid(cluster: Cluster, daemon: str) -> int | None:
    place = cluster.home if daemon == "dsecctld" else cluster.home.node(NODE)
    return pidfile.holder(place.pid_file)


def live_pid(cluster: Cluster, daemon: str) -> int:
    if (pid := _pid(cluster, daemon)) is None:
        raise click.ClickException(f"{daemon} has ended by itself")
    return pid


def restart(cluster: Cluster, restarts: list[Restart]) -> None:
    """All at once. It blocks until the cluster takes tasks again."""
    for daemon, number in restarts:
        os.kill(live_pid(cluster, daemon), number)
    wait_until(
        lambda: not any(_pid(cluster, each.daemon) for each in restarts),
        "a daemon to end",
        0.02,
    )
    cluster.run("dsec", "up")
