"""A private DSec cluster, driven by the commands that users type."""

import json
import os
import sysconfig
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from benchmarks.harness.scratch import scratch
from benchmarks.harness.timing import CPU_COUNT, run, wait_until
from dsec import api
from dsec.home import Home
from dsec.states import State
from libdsec.transport.blocking import Connection


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.home = Home(folder / "home")
        # Where commands run, and so where a host job's output goes.
        self.workdir = folder / "work"
        self.workdir.mkdir()
        self.env = {k: v for k, v in os.environ.items() if k not in ("DSEC_URL", "DSEC_TOKEN")}
        self.env["DSEC_HOME"] = str(self.home.path)

    def run(self, command: str, *args: str | Path) -> str:
        program = Path(sysconfig.get_path("scripts"), command)
        return run([program, *args], cwd=self.workdir, env=self.env)

    def submit(self, *args: str | Path) -> str:
        """The job's id."""
        return self.run("dsub", "--parsable", *args).split()[0]

    def daemon_pids(self) -> dict[str, int]:
        status = json.loads(self.run("dsec", "status", "--json"))
        return {"dsecctld": status["controller"]["pid"], "dsecslurmd": status["nodes"][0]["pid"]}

    def wait_for_job(self, job_id: str) -> None:
        query = api.ProgressQuery(job_id=int(job_id), wait_s=api.MAX_WAIT_S)
        with Connection(self.home.url) as controller:
            wait_until(lambda: controller.call(api.PROGRESS, query).done, f"job {job_id}")

    def wait_for_no_sandbox(self) -> None:
        folders = [self.home.node(node.name).sandboxes for node in self.home.nodes.iterdir()]
        wait_until(lambda: not any(map(os.listdir, folders)), "the last sandbox to go")

    def check_completed(self, job_id: str, task_count: int) -> None:
        tasks = json.loads(self.run("dacct", "-j", job_id, "--json"))
        states = Counter(task["state"] for task in tasks)
        if states != {State.COMPLETED: task_count}:
            raise click.ClickException(f"{task_count} tasks should have completed: {dict(states)}")


@contextmanager
def private_cluster(config: str = "") -> Iterator[Cluster]:
    """`config` is the text of its dsec.toml."""
    with scratch("bench") as folder:
        cluster = Cluster(folder)
        if config:
            cluster.home.create()
            cluster.home.config.write_text(config)
        try:
            cluster.run("dsec", "up", "--cpus", str(CPU_COUNT))
            yield cluster
        finally:
            cluster.run("dsec", "down", "--force")
