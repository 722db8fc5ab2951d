"""Bursts, timeouts, cancels and keys of `run_container` and `run_containers`."""

import asyncio
import signal
import sys
from contextlib import aclosing

import pytest

from dsec import api
from libdsec import (
    DSecClient,
    DSecContainerRunArgs,
    DSecError,
    InvalidRequest,
    Sandbox,
    SandboxEnded,
    StartTimeout,
    State,
)
from tests.support.proxy import proxy_to
from tests.support.sandboxes import cancel, eventually, succeeds
from tests.support.waiting import scaled

SMALL = DSecContainerRunArgs(memory_limit_mb=32, cpu_cores_limit=0.1)
# The shared node has 4 CPUs, and lets limits add up to 64 times that. So two of these fit.
HALF_A_NODE = DSecContainerRunArgs(cpu_cores_limit=128)
NO_SUCH_USER = DSecContainerRunArgs(init_user="no-such-user")
TRAINER = """
import libdsec.sync as dsec

with dsec.DSecClient() as client:
    sandbox = client.run_container(key="trainer/0")
    print(sandbox.id, flush=True)
    script = "echo once >>/runs; until [ -e /go ]; do sleep 0.01; done; cat /runs"
    print(sandbox.run_shell(script, key="turn-1").stdout, end="")
"""


@pytest.fixture
async def proxy(cluster):
    async with proxy_to(cluster.home.socket, cluster.folder / "proxy.sock") as proxy:
        yield proxy


@pytest.fixture
async def watched(proxy):
    async with DSecClient(proxy.url) as client:
        yield client


@pytest.fixture
async def fillers(client):
    return [sandbox async for sandbox in client.run_containers(HALF_A_NODE, 2)]


def unfinished(cluster):
    return sum(entry.task_count for entry in cluster.call(api.QUEUE, api.TaskFilter()))


async def test_8000_calls_are_a_few_requests_over_a_few_connections(cluster, proxy, watched):
    calls = [asyncio.create_task(watched.run_container(HALF_A_NODE)) for _ in range(8000)]
    await eventually(lambda: sum(call.done() for call in calls) == 2)
    assert unfinished(cluster) == 8000
    outcomes = await cancel(*calls)
    started = [each for each in outcomes if isinstance(each, Sandbox)]
    assert unfinished(cluster) == len(started) == 2
    assert proxy.requests[api.CREATE.path] == 2
    assert proxy.requests.total() <= 16
    assert proxy.connections <= 6


async def test_a_burst_starts_and_stops_in_a_few_requests(cluster, proxy, watched):
    started = await asyncio.gather(*(watched.run_container(SMALL) for _ in range(150)))
    results = await asyncio.gather(
        *(each.run_shell("readlink /proc/self/ns/pid") for each in started)
    )
    assert len({each.id for each in started}) == len({each.stdout for each in results}) == 150
    await asyncio.gather(*(each.stop() for each in started))
    assert proxy.requests[api.CREATE.path] == proxy.requests[api.STEER.path] == 1
    assert proxy.connections <= 2
    await eventually(lambda: not unfinished(cluster))


async def test_calls_that_come_while_a_request_is_in_flight_share_the_next(proxy, watched):
    proxy.answers_pass.clear()
    calls = [asyncio.create_task(watched.run_container(SMALL))]
    await proxy.held_an_answer.wait()
    for _ in range(5):
        calls.append(asyncio.create_task(watched.run_container(SMALL)))
        await asyncio.sleep(0)
    proxy.answers_pass.set()
    await asyncio.gather(*calls)
    assert proxy.requests[api.CREATE.path] == 2


async def test_newcomers_are_served_while_others_wait(client, fillers):
    waiting = []
    for _ in range(8):  # More than there are polls.
        waiting.append(asyncio.create_task(client.run_container(HALF_A_NODE)))
        while len(await client.list_sandboxes()) < 2 + len(waiting):
            pass
    await cancel(*waiting[:-1])
    await fillers[0].stop()
    assert await succeeds(await waiting[-1], "true")


async def test_a_refused_call_does_not_fail_those_merged_with_it(client):
    good, bad = await asyncio.gather(
        client.run_container(),
        client.run_container(DSecContainerRunArgs(container_image="No-such-image")),
        return_exceptions=True,
    )
    assert await succeeds(good, "true")
    assert isinstance(bad, DSecError)
    assert "No-such-image" in str(bad)


async def test_a_timeout_gives_the_reason_and_withdraws_the_task(cluster, client, fillers):
    with pytest.raises(TimeoutError, match=r"not started after .* seconds: Resources") as late:
        await client.run_container(HALF_A_NODE, timeout=scaled(1))
    assert isinstance(late.value, DSecError)
    assert late.value.reason == "Resources"
    assert unfinished(cluster) == 2


async def test_a_cancel_while_the_request_is_in_flight_leaves_nothing(cluster, proxy, watched):
    proxy.answers_pass.clear()
    creating = asyncio.create_task(watched.run_container())
    await proxy.held_an_answer.wait()
    assert unfinished(cluster) == 1
    creating.cancel()
    await asyncio.sleep(0)
    proxy.answers_pass.set()
    await asyncio.wait([creating])
    assert creating.cancelled()
    assert unfinished(cluster) == 0


@pytest.mark.parametrize("turns", [0, 1, 2, 3, 5, 8, 30, 100, 300, 1000])
async def test_a_cancel_at_any_moment_leaves_nothing(cluster, client, turns):
    creating = asyncio.create_task(client.run_container())
    for _ in range(turns):
        await asyncio.sleep(0)
    (outcome,) = await cancel(creating)
    assert unfinished(cluster) == isinstance(outcome, Sandbox)


async def test_a_lost_answer_makes_no_second_sandbox(cluster, proxy, watched):
    proxy.answers_pass.clear()
    creating = asyncio.create_task(watched.run_container())
    await proxy.held_an_answer.wait()
    proxy.drop()
    proxy.answers_pass.set()
    await creating
    assert (proxy.requests[api.CREATE.path], unfinished(cluster)) == (2, 1)


async def test_closing_the_client_withdraws_what_still_waits(cluster, fillers):
    async with DSecClient(cluster.url) as leaving:
        creating = asyncio.create_task(leaving.run_container(HALF_A_NODE))
        await eventually(lambda: unfinished(cluster) == 3)
    assert unfinished(cluster) == 2
    with pytest.raises(DSecError, match="closed"):
        await creating


async def test_giving_up_leaves_alone_a_task_that_the_key_found(cluster, client, fillers):
    first = asyncio.create_task(client.run_container(HALF_A_NODE, key="found"))
    await eventually(lambda: unfinished(cluster) == 3)
    async with DSecClient(cluster.url) as other:
        with pytest.raises(StartTimeout):
            await other.run_container(HALF_A_NODE, timeout=0.2, key="found")
    await fillers[0].stop()
    assert await succeeds(await first, "true")


async def test_two_calls_with_one_key_do_not_withdraw_each_others_task(cluster, client, fillers):
    first, second = (
        asyncio.create_task(client.run_container(HALF_A_NODE, key="twice")) for _ in range(2)
    )
    await eventually(lambda: unfinished(cluster) == 3)
    await cancel(first)
    await fillers[0].stop()
    assert await succeeds(await second, "true")


async def test_a_key_is_free_again_after_a_timeout(client, fillers):
    with pytest.raises(StartTimeout):
        await client.run_container(HALF_A_NODE, timeout=0.05, key="again")
    await fillers[0].stop()
    assert await succeeds(await client.run_container(HALF_A_NODE, key="again"), "true")


async def test_a_killed_trainer_finds_its_sandbox_and_its_command(cluster, client):
    first = cluster.start([sys.executable, "-c", TRAINER])
    sandbox = await client.attach(first.stdout.readline().strip())
    await eventually(lambda: succeeds(sandbox, "[ -s /runs ]"))
    first.send_signal(signal.SIGKILL)
    second = cluster.start([sys.executable, "-c", TRAINER])
    assert second.stdout.readline().strip() == sandbox.id
    await sandbox.write_file("/go", "")
    assert second.communicate() == ("once\n", "")


async def test_a_sandbox_that_fails_to_boot_raises_with_its_state(client):
    with pytest.raises(SandboxEnded, match="no-such-user") as failure:
        await client.run_container(NO_SUCH_USER)
    assert failure.value.state.is_final
    assert "no-such-user" in failure.value.reason


async def test_a_cancelled_task_raises_in_its_waiter(cluster, client, fillers):
    waiting = asyncio.create_task(client.run_container(DSecContainerRunArgs(name="doomed")))
    await eventually(lambda: unfinished(cluster) == 3)
    cluster.run("dcancel -n doomed")
    with pytest.raises(SandboxEnded, match="before it started") as end:
        await waiting
    assert end.value.state is State.CANCELLED


async def test_an_array_yields_each_sandbox_with_its_place(client):
    wanted = [DSecContainerRunArgs(env={"N": str(n)}) for n in range(5)]
    found = {each.index: each async for each in client.run_containers(wanted, key="array")}
    assert len({each.id.partition("_")[0] for each in found.values()}) == 1
    for place in range(5):
        assert (await found[place].run_shell("echo $N")).stdout == f"{place}\n"
    again = {each.index: each.id async for each in client.run_containers(wanted, key="array")}
    assert again == {place: each.id for place, each in found.items()}
    assert [each async for each in client.run_containers([])] == []


async def test_an_array_larger_than_the_cluster_flows_through_it(client):
    places = []
    async for sandbox in client.run_containers(HALF_A_NODE, 6):
        places.append(sandbox.index)
        await sandbox.stop()
    assert sorted(places) == list(range(6))


async def test_leaving_an_array_early_withdraws_the_rest(cluster, client):
    async with aclosing(client.run_containers(HALF_A_NODE, 50)) as array:
        kept = await anext(array)
    assert [each.id for each in await client.list_sandboxes()] == [kept.id]
    async for _ in client.run_containers(HALF_A_NODE, 50):
        break
    await eventually(lambda: unfinished(cluster) == 2)


async def test_an_arrays_timeout_keeps_those_that_were_yielded(cluster, client):
    started = set()

    async def collect():
        async for sandbox in client.run_containers(HALF_A_NODE, 5, timeout=1):
            started.add(sandbox.id)

    with pytest.raises(StartTimeout) as late:
        await collect()
    assert f"{5 - len(started)} sandboxes have not started" in str(late.value)
    assert {each.id for each in await client.list_sandboxes()} == started


async def test_an_arrays_failure_comes_after_those_that_start(client):
    array = client.run_containers([NO_SUCH_USER, SMALL, SMALL])
    assert {(await anext(array)).index, (await anext(array)).index} == {1, 2}
    with pytest.raises(SandboxEnded, match="no-such-user"):
        await anext(array)


@pytest.mark.parametrize("arguments", [(SMALL,), (SMALL, -1), ([SMALL], 2), (["host"],)])
async def test_a_bad_array_queues_nothing(cluster, client, arguments):
    with pytest.raises(InvalidRequest):
        await anext(client.run_containers(*arguments))
    assert unfinished(cluster) == 0


async def test_a_call_to_a_listed_sandbox_waits_until_it_starts(client, fillers):
    creating = asyncio.create_task(client.run_container(DSecContainerRunArgs(name="late")))
    (listed,) = await eventually(lambda: client.list_sandboxes(name="late"))
    assert await listed.state() is State.PENDING
    running = asyncio.create_task(listed.run_shell("echo here"))
    await fillers[0].stop()
    assert ((await running).stdout, (await creating).id) == ("here\n", listed.id)
