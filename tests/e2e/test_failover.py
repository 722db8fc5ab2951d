"""Two controllers, two nodes and PostgreSQL, all real, under work and a seeded run of faults."""

import asyncio
import json
import os
import random
import signal
import time
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from itertools import count

import pytest

from benchmarks.harness.ports import free_ports
from benchmarks.harness.postgres import postgres
from dsec import api
from dsec.cluster.editing import with_settings
from dsec.cluster.status import sandbox_count
from dsec.errors import Unavailable
from dsec.spec import Bind, JobSpec
from libdsec import DSecClient, DSecContainerRunArgs, SandboxEnded
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.endpoint import Endpoint
from tests.support.accounts import current_account
from tests.support.cables import cables
from tests.support.clusters import private_cluster, public_folder
from tests.support.history import History, broken_promises
from tests.support.waiting import scaled, wait_until

TAKEOVER_S = 10
TASKS_PER_JOB = 3
SCRIPT = b"""echo ${DSEC_ARRAY_JOB_ID}_$DSEC_ARRAY_TASK_ID $DSEC_ATTEMPT >> /count/starts
sleep $DSEC_ARRAY_TASK_ID; echo $DSEC_ATTEMPT > $DSEC_RESULT"""


class Shard:
    """Every connection to a controller, and from one to the database, goes through a cable."""

    def __init__(self, stack):
        self.history, self.takeovers = History(), {}
        self.server, self.cables = stack.enter_context(postgres()), stack.enter_context(cables())
        self.database = self.server.new_database()
        self.folder = stack.enter_context(public_folder(current_account()))
        (self.folder / "count").mkdir()
        (self.folder / "count").chmod(0o777)
        self._ports = dict(zip("ab", free_ports(2), strict=True))
        self.urls = self._urls_for("client")
        # It has no `urls`, from which a node would learn a way round its own cables.
        config = (
            f'[controller]\nlisten = "127.0.0.1:{self._ports["a"]}"\ntls_on_loopback = true\n'
            f"node_timeout_s = {scaled(9)}\n"
            f'[store]\nlocation = "{self.folder}/store"\n'
        ) + self.server.config(self.database, url=self._database_url_for("a"))

        def host(config=None):
            return stack.enter_context(private_cluster(current_account(), config))

        self.controllers = {"a": (first := host(config)), "b": (second := host())}
        first.up("--nodes 0")
        first.run(f"dsec standby {second.home.path} --listen 127.0.0.1:{self._ports['b']}")
        own = {"url": self._database_url_for("b")}
        second.home.config.write_text(with_settings(second.home.config, "database", own))
        second.up("--nodes 0")
        self.nodes = {name: host() for name in ("n1", "n2")}
        for name, node in self.nodes.items():
            credentials = first.json(f"dsec enrol {name} -o -") | {"urls": self._urls_for(name)}
            node.write("node.json", json.dumps(credentials), 0o600)
            node.run("dsec join node.json --cpus 4 --mem 8G --listen 127.0.0.1:0")

    def _urls_for(self, caller):
        ports = [self.cables.lay(port, caller, name) for name, port in self._ports.items()]
        return [f"https://127.0.0.1:{port}" for port in ports]

    def _database_url_for(self, name):
        return self.server.url(self.database, self.cables.lay(self.server.port, name, f"{name}-db"))

    def serves(self, name):
        with suppress(Unavailable):
            return self.controllers[name].call(api.HEALTH, api.HealthQuery(ready=True))

    def primary(self):
        return wait_until(lambda: next(filter(self.serves, self.controllers), None), "a primary")

    def replaced(self, fault, strike):
        """Strike the primary, and wait until the standby serves."""
        old, since = self.primary(), time.monotonic()
        strike(old)
        wait_until(lambda: self.serves("b" if old == "a" else "a"), "the standby to serve")
        self.takeovers[fault] = round(time.monotonic() - since, 1)
        return old

    def progress(self):
        """Wait until a job that is submitted from now on has a result."""
        last = max(self.history.acknowledged.values(), default=0)

        def has_result():
            ends = self.history.ends_seen.copy()
            return any(int(task.partition("_")[0]) > last + 1 for task, *_ in ends)

        wait_until(has_result, "the work to go on")

    def settle(self):
        self.cables.cut()
        self.progress()
        wait_until(lambda: self._linked() == {"n1", "n2"}, "both nodes")
        wait_until(lambda: self._sql(_LOCK_SESSIONS) == [(2,)], "a standby")

    def _linked(self):
        with suppress(Unavailable):
            nodes = self.controllers[self.primary()].call(api.NODES, api.Nothing())
            return {node.name for node in nodes if node.state != "down"}

    def _sql(self, statement):
        return self.server.sql(self.database, statement)

    def kill_primary(self, chance):
        old = self.replaced("killed", lambda name: self.controllers[name].kill("dsecctld"))
        self.progress()
        self.controllers[old].up("--nodes 0")

    def freeze_primary(self, chance):
        pid = self.controllers[self.primary()].pid("dsecctld")
        try:
            self.replaced("frozen", lambda name: os.kill(pid, signal.SIGSTOP))
            self.progress()
        finally:
            os.kill(pid, signal.SIGCONT)

    def cut_primary_from_database(self, chance):
        self.replaced("cut from the database", lambda name: self.cables.cut(f"{name}-db"))
        self.progress()

    def cut_primary_from_all(self, chance):
        self.replaced("cut from all", self.cables.cut)
        self.progress()

    def restart_database(self, chance):
        self.server.stop(abruptly=True)
        self.server.start()

    def kill_node(self, chance):
        name = chance.choice(sorted(self.nodes))
        self.nodes[name].kill(name)
        self.nodes[name].run("dsec join")

    def cut_node(self, chance):
        busy = "SELECT DISTINCT node FROM attempts WHERE ended_at IS NULL ORDER BY node"
        (name,), since = chance.choice(wait_until(lambda: self._sql(busy))), time.time()
        self.cables.cut(name)
        lost = "SELECT 1 FROM attempts WHERE state = 'NODE_FAIL'"
        wait_until(lambda: self._sql(lost), "the node to be lost")
        self.history.absences.append((name, since, time.time()))
        self.progress()

    def read_back(self):
        history, controller = self.history, self.controllers[self.primary()]
        history.jobs = self._sql("SELECT id, name FROM jobs WHERE name != 'sandbox'")
        history.tasks = {t["id"]: t for job, _ in history.jobs for t in controller.wait(job)}
        wait_until(lambda: not self._sql("SELECT 1 FROM attempts WHERE ended_at IS NULL"))
        history.attempts = self._sql(_ATTEMPTS)
        lines = (self.folder / "count" / "starts").read_text().splitlines()
        history.starts = [(task, int(number)) for task, number in map(str.split, lines)]


_LOCK_SESSIONS = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'dsecctld lock'"
_ATTEMPTS = (
    "SELECT job_id || '_' || task_index, number, name = 'sandbox', started_at IS NOT NULL,"
    " node, state, attempts.ended_at FROM attempts JOIN jobs ON id = job_id"
)
FAULTS = (
    *(Shard.kill_primary, Shard.freeze_primary, Shard.restart_database, Shard.kill_node),
    *(Shard.cut_primary_from_database, Shard.cut_primary_from_all, Shard.cut_node),
)


def strike(shard, chance):
    for fault in chance.sample(FAULTS, len(FAULTS)):
        shard.settle()
        time.sleep(chance.random())
        print(time.strftime("%T"), fault.__name__)
        fault(shard, chance)
    shard.settle()


async def submit(shard, controller, over, following):
    """No call may fail: each outlasts the fault that it meets."""

    async def follow(job_id):
        page = api.ResultsPage(tasks=[], after=0, done=False)
        while not page.done:
            query = api.ResultsQuery(job_id=job_id, after=page.after, wait_s=api.MAX_WAIT_S)
            page = await controller.call(api.RESULTS, query)
            shard.history.ends_seen |= {(t.id, t.state.value, t.result) for t in page.tasks}

    for number in count():
        spec = JobSpec(
            name=f"batch{number}",
            script=SCRIPT,
            image="host",
            array=f"0-{TASKS_PER_JOB - 1}",
            cpu_millis=100,
            memory_bytes=64 << 20,
            binds=(Bind(source=str(shard.folder / "count"), target="/count"),),
        )
        job_id = (await controller.call(api.SUBMIT, api.Submission(spec=spec))).job_id
        shard.history.acknowledged[spec.name] = job_id
        following.create_task(follow(job_id))
        await asyncio.sleep(scaled(0.3))
        if over.is_set():
            return


async def use_sandboxes(shard, client, over):
    while not over.is_set():
        sandbox = await client.run_container(DSecContainerRunArgs())
        counts = shard.history.counts[sandbox.id] = []
        with suppress(SandboxEnded):  # The history says whether it had a right to.
            while not over.is_set():
                counts.append(int((await sandbox.run_shell("echo >> /n; wc -l < /n")).stdout))
                await asyncio.sleep(scaled(0.2))
            await sandbox.stop()


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", [1, 2])
async def test_a_seeded_run_of_faults_breaks_no_promise(seed, monkeypatch):
    with ExitStack() as stack:
        shard, over = Shard(stack), asyncio.Event()
        stack.callback(shard.cables.cut)
        home = shard.controllers["a"].home
        monkeypatch.setenv("DSEC_CA", str(home.ca))
        url, token = ",".join(shard.urls), home.token.read_text()
        async with (
            aclosing(AsyncConnection(Endpoint(url, token), retry_s=scaled(30))) as controller,
            DSecClient(url, token) as client,
            asyncio.TaskGroup() as work,
        ):
            work.create_task(submit(shard, controller, over, work))
            for _ in range(3):
                work.create_task(use_sandboxes(shard, client, over))
            await asyncio.to_thread(strike, shard, random.Random(seed))
            over.set()
        shard.read_back()
        history = shard.history
        print(f"{len(history.tasks)} tasks, {len(history.attempts)} attempts; {shard.takeovers}")
        assert broken_promises(history, TASKS_PER_JOB) == []
        assert max(shard.takeovers.values()) < scaled(TAKEOVER_S)
        wait_until(lambda: not any(sandbox_count(n.home, name) for name, n in shard.nodes.items()))


LOST = ("1_0", 1, False, True, "n1", "NODE_FAIL", 5)
AGAIN = ("1_0", 2, False, True, "n2", "COMPLETED", 9)
SOUND = History(
    acknowledged={"a": 1},
    ends_seen={("1_0", "COMPLETED", 2)},
    starts=[("1_0", 1), ("1_0", 2)],
    counts={"2": [1, 2]},
    absences=[("n1", 4, 6)],
    jobs=[(1, "a")],
    tasks={"1_0": {"state": "COMPLETED", "result": 2, "attempts": 2}},
    attempts=[LOST, AGAIN],
)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"jobs": []}, "acknowledged job 1 is gone"),
        ({"jobs": [(1, "a"), (2, "a")]}, "acted 2 times"),
        ({"tasks": {"1_0": {"state": "FAILED"}}}, "is FAILED"),
        ({"tasks": {"1_0": {"state": "COMPLETED", "result": 1, "attempts": 2}}}, "stale attempt"),
        ({"ends_seen": {("1_0", "COMPLETED", 1)}}, "changed"),
        ({"starts": [("1_0", 2)] * 2}, "ran 2 times"),
        ({"starts": []}, "never ran"),
        ({"absences": []}, "though its node was there"),
        ({"attempts": [(*LOST[:2], True, *LOST[3:]), AGAIN]}, "ran again"),
        ({"counts": {"2": [1, 3]}}, "did not each run once"),
    ],
)
def test_the_check_of_a_history_finds_each_kind_of_breach(change, complaint):
    assert broken_promises(SOUND, 1) == []
    assert complaint in "\n".join(broken_promises(replace(SOUND, **change), 1))
