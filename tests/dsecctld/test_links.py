import math

import pytest

from dsec import api, link
from dsec.dsecctld.identity import Identity
from dsec.dsecctld.links import as_enrolled
from dsec.ids import AttemptId
from dsec.states import State
from tests.support.sandboxes import eventually


async def test_a_node_hears_of_an_attempt_only_once_it_is_on_disk(rig):
    node = await rig.node()
    await rig.submit()
    attempt = (await node.expect(link.Start)).attempt
    assert rig.sql("SELECT node, incarnation, state FROM attempts") == [("a", "first", None)]
    await node.end(attempt)
    assert rig.sql("SELECT state FROM tasks") == [("COMPLETED",)]


async def test_a_silent_node_loses_its_task_and_its_late_result_does_not_count(new_rig):
    rig = await new_rig("[controller]\nnode_timeout_s = 1")
    silent = await rig.node("a")
    await rig.submit()
    stale = await silent.start()
    silent.beating.cancel()
    other = await rig.node("b")
    current = await other.start()

    back = await rig.node("a", like=silent, has=[stale])
    assert (await back.expect(link.Forget)).attempt == stale
    await back.end(stale, result=b'"stale"')
    await back.end(current, result=b'"from the wrong node"')
    await other.end(current, result=b'"current"')
    detail = await rig.call(api.TASK, job_id=1, index=0)
    assert (detail.task.result, detail.task.attempts) == ("current", 2)
    assert [(a.node, a.state) for a in detail.attempts] == [("a", "NODE_FAIL"), ("b", "COMPLETED")]


async def test_a_dropped_connection_alone_loses_nothing(rig):
    node = await rig.node()
    await rig.submit()
    attempt = await node.start()
    await node.hang_up()

    async def is_down():
        return (await rig.call(api.NODES))[0].state == "down"

    await eventually(is_down)
    assert await rig.states() == [State.RUNNING]
    node = await rig.node(like=node, has=[attempt], pid=2)
    await node.end(attempt)
    assert [(task.state, task.attempts) for task in await rig.tasks()] == [("COMPLETED", 1)]


async def test_a_rebooted_node_gets_a_new_attempt(rig):
    node = await rig.node()
    await rig.submit()
    await node.expect(link.Start)
    await node.hang_up()
    node = await rig.node(like=node, incarnation="second")
    assert await node.run() == (1, 0, 2)


async def test_a_refused_attempt_leaves_no_trace(rig):
    node = await rig.node()
    await rig.submit()
    attempt = (await node.expect(link.Start)).attempt
    await node.send(link.Heartbeat(load=0, problem="full disk"), link.Refused(attempt=attempt))
    await node.sync("full disk")
    assert await rig.queue() == [(1, None, State.PENDING, "ReqNodeNotAvail")]
    assert (await rig.call(api.NODES))[0].reason == "full disk"
    assert rig.sql("SELECT * FROM attempts") == []
    await node.send(link.Heartbeat(load=0))
    assert await node.run() == attempt


async def test_a_second_daemon_cannot_take_a_name_even_while_the_first_redials(rig):
    node = await rig.node()
    await rig.submit()
    attempt = await node.start()
    rival = await rig.dial(incarnation="other", pid=2)
    assert "already node a" in (await rival.expect(link.Rejected)).reason
    await node.hang_up()
    await (await rig.dial(incarnation="other", pid=2)).expect(link.Rejected)
    node = await rig.node(like=node, has=[attempt])
    await node.end(attempt)
    assert await rig.states() == [State.COMPLETED]


async def test_the_attempts_of_another_cluster_are_all_stale(rig):
    node = await rig.node(cluster_id="another", has=[AttemptId(1, 0, 1)])
    assert (await node.expect(link.Forget)).attempt == (1, 0, 1)


@pytest.mark.parametrize(
    ("fields", "cause"), [({"version": 99}, "version 99"), ({"name": "a\x1b"}, "no name")]
)
async def test_a_hello_that_will_not_do_is_rejected_with_the_cause(rig, fields, cause):
    assert cause in (await (await rig.dial(**fields)).expect(link.Rejected)).reason
    assert await rig.call(api.NODES) == []


async def test_nonsense_from_a_node_is_the_platforms_failure_and_harms_no_other(rig):
    node = await rig.node(cpus=1)
    await rig.submit(array="0-2", requeue=False)
    await node.run(ended_at=math.nan)
    await node.run(max_memory_bytes=2**63)
    await node.run(State.RUNNING)
    await node.socket.send_bytes(b"\xc1")
    async for _ in node.socket:
        pass
    assert await rig.states() == [State.NODE_FAIL] * 3


async def test_a_backlog_shows_as_pending_and_is_recalled_for_a_drain(rig):
    node = await rig.node(cpus=1)
    await rig.submit(array="0-9")
    for _ in range(3):
        await node.run(started_at=0, ended_at=0.001)
    await node.start()
    backlog = [(await node.expect(link.Start)).attempt for _ in range(6)]
    await node.sync()
    assert await rig.queue() == [(1, "4-9", "PENDING", "Resources"), (1, "3", "RUNNING", "")]
    await rig.call(api.DRAIN, nodes=("a",), drain=True)
    await node.expect(link.Recall)
    await node.send(*(link.Refused(attempt=attempt) for attempt in backlog))
    await node.sync()
    assert (await rig.queue())[0] == (1, "4-9", "PENDING", "ReqNodeNotAvail")
    assert (await rig.call(api.NODES))[0].state == "draining"


@pytest.mark.parametrize("nonsense", [{"cpu_millis": 0}, {"memory_overcommit": math.nan}])
async def test_a_node_whose_offer_the_scheduler_could_not_use_is_rejected(rig, nonsense):
    offer = link.Offer(**{"cpu_millis": 1000, "memory_bytes": 2**33, "backends": (), **nonsense})
    node = await rig.dial(offer=offer)
    assert next(iter(nonsense)) in (await node.expect(link.Rejected)).reason
    assert await rig.call(api.NODES) == []


@pytest.mark.parametrize(
    "report", [link.Heartbeat(load=math.nan), link.Heartbeat(load=0, problem="x" * 5000)]
)
async def test_an_unsound_or_oversized_frame_ends_the_link_and_no_task(rig, monkeypatch, report):
    monkeypatch.setattr(link, "MAX_NODE_FRAME_BYTES", 4096)
    node = await rig.node()
    await rig.submit()
    attempt = await node.start()
    await node.send(report)

    async def is_down():
        return (await rig.call(api.NODES))[0].state == "down"

    await eventually(is_down)
    await (await rig.node(like=node, has=[attempt])).end(attempt)
    assert [(task.state, task.attempts) for task in await rig.tasks()] == [("COMPLETED", 1)]


def test_a_node_of_another_host_must_serve_where_clients_can_go():
    def admitted(url, is_far):
        offer = link.Offer(cpu_millis=1, memory_bytes=1, backends=())
        usual = {"version": 1, "release": "", "pid": 1, "cluster_id": "", "incarnation": ""}
        hello = link.Hello(name="a", offer=offer, unix_url="", tcp_url=url, **usual)
        return as_enrolled(Identity("a", "node", "print", 0), hello, is_far=is_far).tcp_url

    assert admitted("https://127.0.0.1:1", is_far=False) == "https://127.0.0.1:1#print"
    assert admitted("https://a.invalid:1#other", is_far=True) == "https://a.invalid:1#print"
    with pytest.raises(Exception, match="no other host reaches"):
        admitted("https://127.0.0.1:1", is_far=True)
    with pytest.raises(Exception, match="not at https"):
        admitted("https://a.invalid:99999", is_far=True)
