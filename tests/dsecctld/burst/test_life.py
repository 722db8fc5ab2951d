"""A real controller, whose pool's commands only take notes. The test plays the nodes."""

import pytest

from dsec import api, link
from dsec.errors import InvalidRequest
from dsec.spec import Bind
from tests.support.sandboxes import eventually

CONTROLLER = '[controller]\nlisten = "127.0.0.1:0"\ntls_on_loopback = true\n'
POOL = """
[burst.cloud]
nodes = "c[1-2]"
cpus = 2
memory_bytes = "8G"
start = ["sh", "{folder}/cloud", "start"]
stop = ["sh", "{folder}/cloud", "stop"]
grow_above = 1
grow_after_s = 0
poll_s = 0.02
"""
# A launch's file stands for its machine.
CLOUD = """
cd "$(dirname "$0")"
[ $1 = stop ] || touch "machines/$DSEC_LAUNCH_ID"
while [ -e $1-hangs ]; do sleep 0.02; done
! cat $1-fails 2>/dev/null || exit 1
[ $1 = start ] || rm -f "machines/$DSEC_LAUNCH_ID"
"""


@pytest.fixture
def new_site(new_rig, tmp_path):
    async def make(settings="shrink_after_s = 0"):
        (tmp_path / "cloud").write_text(CLOUD)
        (tmp_path / "machines").mkdir()
        rig = await new_rig(CONTROLLER + POOL.format(folder=tmp_path) + settings)
        rig.machines = lambda: sorted(path.name for path in (tmp_path / "machines").iterdir())
        return rig

    return make


async def has_machines(rig, *nodes):
    await eventually(lambda: [name.split("-")[1] for name in rig.machines()] == list(nodes))


async def shows(rig, name, state, reason=""):
    async def agrees():
        node = next(node for node in await rig.call(api.NODES) if node.name == name)
        return node.state == state and reason in node.reason

    await eventually(agrees)


async def test_a_node_is_started_for_a_task_and_then_revoked_and_stopped(new_site):
    rig = await new_site()
    await shows(rig, "c1", "off", "it starts when it is needed")
    await rig.submit(constraint="cloud")
    await has_machines(rig, "c1")
    assert [member.name for member in await rig.call(api.ENROLMENTS)] == ["c1"]
    node = await rig.node("c1")
    await node.report_end(await node.start())
    await has_machines(rig)
    assert await rig.states() == ["COMPLETED"]
    assert await rig.call(api.ENROLMENTS) == []


async def test_a_busy_node_drains_first_and_serves_again_if_it_is_needed(new_site):
    rig = await new_site()
    await rig.node("own", cpus=10)
    await rig.submit(constraint="cloud")
    await has_machines(rig, "c1")
    machines, node = rig.machines(), await rig.node("c1")
    first = await node.start()
    await shows(rig, "c1", "draining", "given back when its tasks end")
    await rig.submit(constraint="cloud")
    await node.run()
    assert rig.machines() == machines
    await node.report_end(first)
    await has_machines(rig)


async def test_a_start_that_a_restart_cut_short_is_neither_repeated_nor_leaked(new_site, tmp_path):
    rig = await new_site()
    (tmp_path / "start-hangs").touch()
    job = await rig.submit()
    await has_machines(rig, "c1")
    machines = rig.machines()
    await rig.restart()
    await (await rig.node("c1")).start()
    assert rig.machines() == machines

    # Even where the settings no longer know of it.
    await rig.stop()
    rig.home.config.write_text(CONTROLLER)
    await rig.start()
    await rig.node("c1", incarnation="second")
    await has_machines(rig)
    assert await rig.states(ids=(str(job),)) == ["PENDING"]


async def test_a_stop_that_fails_is_tried_again_by_this_controller_and_the_next(new_site, tmp_path):
    rig = await new_site()
    (tmp_path / "stop-fails").write_text("the cloud is busy")
    job = await rig.submit()
    await has_machines(rig, "c1")
    await rig.steer("cancel", job)
    await shows(rig, "c1", "off", "can't be given back yet: the cloud is busy")
    await rig.restart()
    await shows(rig, "c1", "off", "can't be given back yet")
    (tmp_path / "stop-fails").unlink()
    await has_machines(rig)


async def test_a_start_that_fails_is_cleaned_up_shown_and_tried_again(new_site, tmp_path):
    rig = await new_site()
    (tmp_path / "start-fails").write_text("no capacity in this zone")
    job = await rig.submit()
    await shows(rig, "c2", "off", "last start failed: no capacity in this zone")

    async def was_tried_again():
        text = (await rig.call(api.METRICS)).decode()
        return float(text.split('\ndsec_burst_starts_total{pool="cloud"} ')[1].split()[0]) > 1

    await eventually(was_tried_again)
    await rig.steer("cancel", job)
    await has_machines(rig)


async def test_a_node_that_never_joins_is_stopped(new_site):
    rig = await new_site("start_timeout_s = 0.5")
    await rig.submit()
    first, *_ = await eventually(rig.machines)
    await shows(rig, "c2", "off", "last start failed")
    await eventually(lambda: first not in rig.machines())


async def test_only_tasks_whose_files_the_nodes_reach_go_there(new_site):
    rig = await new_site("")
    with pytest.raises(InvalidRequest, match="touch the host's files"):
        await rig.submit(binds=(Bind(source="/data", target="/data"),))
    await rig.submit()
    await has_machines(rig, "c1")
    node = await rig.node("c1")
    await node.run()
    node.beating.cancel()
    await node.send(link.Heartbeat(load=0, store_outage="the store does not answer"))
    await shows(rig, "c1", "drained", "it takes no task without the store")


async def test_a_pool_learns_what_its_nodes_lack(new_site):
    rig = await new_site("")
    await rig.submit(latency_class="ls")
    await has_machines(rig, "c1")
    await rig.node("c1")

    async def is_known():
        return not any(node.latency_classes for node in await rig.call(api.NODES))

    await eventually(is_known)
    with pytest.raises(InvalidRequest, match="latency class"):
        await rig.submit(latency_class="ls")


async def test_a_cluster_that_stops_gives_its_nodes_back_first(new_site):
    rig = await new_site("min_nodes = 2")
    await has_machines(rig, "c1", "c2")
    await rig.call(api.QUIESCE)
    assert rig.machines() == []
