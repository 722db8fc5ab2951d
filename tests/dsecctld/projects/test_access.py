import asyncio
import os
import pwd
import time

import pytest

from dsec import api, link
from dsec.errors import InvalidRequest, NotFound, PermissionDenied, Unauthenticated
from dsec.states import State
from dsec.tickets import verify_ticket
from tests.dsecctld.projects.lab import create, enrol, found_lab, issue, listed
from tests.support.sandboxes import eventually

ME = pwd.getpwuid(os.geteuid()).pw_name


async def visible(rig, token):
    queued = {entry[0] for entry in await rig.queue(token=token)}
    assert queued == {task.job_id for task in await rig.tasks(token=token)}
    return queued


async def test_a_manager_lists_and_steers_the_jobs_below_and_cannot_look_in(rig):
    await found_lab(rig)
    node = await rig.node()
    await rig.create({"project": "lab/solve"}, token="eve")
    await node.start()
    await rig.submit(project="lab/build", env={"KEY": "secret"}, hold=True, token="bob")
    await rig.submit(hold=True, token="bob")
    assert [await visible(rig, user) for user in ("ada", "bob", "eve")] == [{1, 2}, {2, 3}, {1}]

    assert (await rig.ready(1, token="eve"))[0].ticket
    assert (await rig.ready(1, token="ada"))[0].ticket is None
    for route in (api.OUTPUT, api.COLLECTED, api.SNAPSHOT):
        with pytest.raises(PermissionDenied, match="not look in"):
            await rig.call(route, job_id=1, index=0, token="ada")
    shown = (await rig.call(api.JOB, job_id=2, token="ada")).spec
    assert (shown.script, shown.env) == (b"", {})

    with pytest.raises(PermissionDenied, match="another user"):
        await rig.steer("cancel", 3, token="ada")
    assert await rig.steer("cancel", users=("bob",), token="ada") == 1
    assert await rig.states(ids=("2", "3")) == [State.CANCELLED, State.PENDING]


async def test_a_bound_token_reaches_only_its_subtree_even_among_its_users_jobs(rig):
    await found_lab(rig)
    await create(rig, "lab/solve/deep", "ada")
    await create(rig, "lab/solved", "ada")
    await issue(rig, "solver", project="lab/solve", role="member", token="ada")
    for project in ("default", "lab", "lab/solved", "lab/solve/deep"):
        await rig.submit(project=project, token="ada")
    await rig.submit(project="lab/solve", token="eve")
    await rig.submit(token="solver")
    assert await visible(rig, "solver") == {4, 6}
    assert list(await listed(rig, "solver")) == ["lab/solve", "lab/solve/deep"]
    for refused in (
        rig.submit(project="default", token="solver"),
        rig.steer("cancel", 1, token="solver"),
        rig.call(api.OUTPUT, job_id=3, index=0, token="solver"),
        rig.call(api.SET_DEFAULT_PROJECT, project="lab/solve", token="solver"),
        enrol(rig, "lab/solve", "zoe", token="solver"),
    ):
        with pytest.raises(PermissionDenied):
            await refused
    assert await rig.steer("cancel", users=("ada",), token="solver") == 2

    [hers] = await rig.create({"project": "lab/build"}, keys=["k"], token="ada")
    [its] = await rig.create(keys=["k"], token="solver")
    assert (its.existed, its.id == hers.id) == (False, False)
    assert [info.id for info in await rig.sandboxes(token="solver")] == [its.id]


async def test_a_bound_token_has_the_unix_account_only_if_that_is_asked_for(rig):
    await create(rig, "lab")
    await enrol(rig, "lab", ME)
    await issue(rig, "sealed", project="lab")
    await issue(rig, "open", project="lab", host_access=True)
    with pytest.raises(PermissionDenied, match="no Unix account"):
        await rig.submit(output="/var/tmp/out", token="sealed")
    with pytest.raises(PermissionDenied, match="no Unix account"):
        await issue(rig, "wider", host_access=True, token="sealed")
    job_id = await rig.submit(output="/var/tmp/out", token="open")
    await rig.call(api.OUTPUT, job_id=job_id, index=0, token="open")
    with pytest.raises(PermissionDenied, match="Unix account"):
        await rig.call(api.OUTPUT, job_id=job_id, index=0, token="sealed")


async def test_a_manager_cannot_run_a_job_again_in_a_members_unix_account(rig):
    await found_lab(rig)
    for output in ("/var/tmp/out", None):
        await rig.steer("cancel", await rig.submit(project="lab", output=output))
    with pytest.raises(PermissionDenied):
        await rig.steer("retry", 1, token="ada")
    assert await rig.steer("retry", users=(ME,), token="ada") == 1
    assert await rig.states() == [State.CANCELLED, State.PENDING]


async def test_a_token_issues_none_beyond_itself_and_takes_them_along_when_revoked(rig):
    await found_lab(rig)
    first = await issue(rig, "1", project="lab/solve", role="member", lifetime_s=600, token="ada")
    for wider in ({"project": "lab"}, {"role": "manager"}, {"lifetime_s": 601}, {"user": "eve"}):
        with pytest.raises(PermissionDenied):
            await issue(rig, "x", token="1", **wider)
    with pytest.raises(PermissionDenied, match="another user's token"):
        await issue(rig, "x", user="eve", project="lab/solve", token="ada")
    with pytest.raises(InvalidRequest, match="zoe is not in the project"):
        await issue(rig, "x", user="zoe", project="lab")
    second = await issue(rig, "2", token="1")
    third = await issue(rig, "3", token="2")
    assert (third.project, third.role, third.expires_at) == (
        "lab/solve",
        "member",
        first.expires_at,
    )

    assert await rig.call(api.TOKENS, token="3") == [first, second, third]
    with pytest.raises(NotFound):
        await rig.call(api.REVOKE_TOKENS, ids=(first.parent,), token="1")
    assert await rig.call(api.REVOKE_TOKENS, ids=(second.id,), token="ada") == [second, third]
    await rig.queue(token="1")
    with pytest.raises(Unauthenticated, match="revoked"):
        await rig.queue(token="3")


async def test_a_manager_revokes_the_projects_tokens_and_no_others(rig):
    await found_lab(rig)
    bound = await issue(rig, "bound", project="lab/solve", token="eve")
    assert await rig.call(api.REVOKE_TOKENS, users=("eve",), token="ada") == [bound]
    await rig.queue(token="eve")


async def test_tickets_end_with_their_token_also_on_a_node_that_was_away(rig):
    info = await issue(rig, "hers", user="ada")
    node = await rig.node()
    await rig.create(token="hers")
    attempt = await node.start()
    hers, admins = [(await rig.ready(1, token=token))[0].ticket.token for token in ("hers", "")]
    await node.hang_up()
    await rig.call(api.REVOKE_TOKENS, ids=(info.id,))
    await rig.restart()
    node = await rig.node(like=node, has=[attempt])
    key, revoked = node.welcome.ticket_key, (await node.expect(link.Revoked)).token_ids
    assert verify_ticket(key, admins, time.time(), revoked) == attempt
    with pytest.raises(Unauthenticated, match="revoked"):
        verify_ticket(key, hers, time.time(), revoked)


async def test_a_token_expires_and_no_ticket_outlasts_it(rig):
    hour = await issue(rig, "hour", user="ada", lifetime_s=3600)
    await issue(rig, "second", user="ada", lifetime_s=1)
    node = await rig.node()
    await rig.create(token="hour")
    await node.start()
    assert (await rig.ready(1, token="hour"))[0].ticket.expires_at <= hour.expires_at

    async def refusal():
        [answer] = await asyncio.gather(rig.queue(token="second"), return_exceptions=True)
        return isinstance(answer, Unauthenticated) and str(answer)

    assert "expired" in await eventually(refusal)
    assert await rig.call(api.TOKENS, token="hour") == [hour]
