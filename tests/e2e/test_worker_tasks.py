"""dsub --allow-sandboxes: what a task's own token reaches, and for how long."""

from dataclasses import replace

import pytest

from benchmarks.harness.ports import free_ports
from dsec.spec import POOL_LABEL
from libdsec import (
    DSecClient,
    DSecContainerRunArgs,
    DSecFnCallArgs,
    PermissionDenied,
    SandboxEnded,
    Unauthenticated,
)
from tests.support.waiting import wait_until

# The test takes the task's place, with the variables that the task was given.
TELL = (
    "--allow-sandboxes --network host --mem 64M -c 0.1 --wrap"
    " 'echo $DSEC_URL $DSEC_TOKEN > tmp.$DSEC_JOB_ID; mv tmp.$DSEC_JOB_ID"
    " given.$DSEC_JOB_ID.$DSEC_ATTEMPT; exec sleep 1000'"
)


def given_to(cluster, task, attempt=1):
    path = cluster.folder / f"given.{task}.{attempt}"
    wait_until(path.exists, path.name)
    return path.read_text().split()


async def test_a_worker_reaches_only_its_own_sandboxes_and_they_end_with_it(new_cluster):
    [port] = free_ports(1)
    listen = f'[controller]\nlisten = "127.0.0.1:{port}"\n[node]\nlisten = "127.0.0.1:0"\n'
    cluster = new_cluster(config=listen)
    assert "add --network host" in cluster.refused("dsub --allow-sandboxes --wrap true")
    cluster.run("dproject create lab")
    job = cluster.submit(f"-A lab --array 0-1 {TELL}")
    url, token = given_to(cluster, f"{job}_0")
    args = DSecContainerRunArgs(name="rollout", project="lab")

    async with (
        DSecClient(cluster.url) as user,
        DSecClient(url, token) as worker,
        DSecClient(*given_to(cluster, f"{job}_1")) as sibling,
    ):
        users, own, siblings = [
            await c.run_container(args, key="k") for c in (user, worker, sibling)
        ]
        assert len({users.id, own.id, siblings.id}) == 3
        assert (await worker.run_container(args, key="k")).id == own.id
        await own.write_file("/note", "mine")
        (fork,) = await own.fork(1)
        assert await fork.read_file("/note") == b"mine"
        assert {each.id for each in await worker.list_sandboxes()} == {own.id, fork.id}
        assert len(await user.list_sandboxes(name="rollout")) == 4
        assert (await worker.call(DSecFnCallArgs(code="echo 3", language="shell"))).stdout == "3\n"
        await worker.run_container(replace(args, name="planted", labels={POOL_LABEL: "graders"}))
        assert await user.list_sandboxes(name="planted")
        assert not await user.list_sandboxes(labels={POOL_LABEL: "graders"})

        for foreign in (users.id, siblings.id, f"{job}_0"):
            for call in (worker.attach, worker.stop):
                with pytest.raises(PermissionDenied, match="not made by the task"):
                    await call(foreign)
        with pytest.raises(PermissionDenied, match="only creates and drives"):
            await worker.submit(wrap="true", image="host")
        with pytest.raises(PermissionDenied, match="only the project lab"):
            await worker.run_container(DSecContainerRunArgs(project="default"))
        await users.pack_diff("taken")
        await own.pack_diff("free")
        with pytest.raises(PermissionDenied, match="is taken"):
            await own.pack_diff("taken")
        refusal = cluster.refused(f"DSEC_TOKEN={token} dproject token create")
        assert "only creates and drives" in refusal
        async with DSecClient(url, token.replace(f"{job}_0", f"{job}_1")) as forger:
            with pytest.raises(Unauthenticated, match="does not know"):
                await forger.list_sandboxes()

        cluster.kill("dsecctld")
        cluster.up()
        assert (await worker.attach(own.id)).id == own.id
        cluster.run(f"dctl requeue {job}_0")
        cluster.wait_for_state(f"{own.id},{fork.id}", "COMPLETED")
        with pytest.raises(SandboxEnded):
            await own.run_shell("true")
        with pytest.raises(Unauthenticated, match="has ended"):
            await worker.list_sandboxes()
        async with DSecClient(*given_to(cluster, f"{job}_0", 2)) as again:
            assert (await again.run_container(args, key="k")).id != own.id

        assert await siblings.state() == "RUNNING"
        cluster.run(f"dcancel {job}")
        wait_until(lambda: [t["id"] for t in cluster.json("dq --json")] == [users.id])


def test_a_cluster_that_no_task_could_reach_refuses(cluster):
    refusal = cluster.refused("dsub --allow-sandboxes --network host --wrap true")
    assert "needs `listen`" in refusal
