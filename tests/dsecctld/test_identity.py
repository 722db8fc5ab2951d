import logging
import re
import stat
from types import SimpleNamespace

import aiohttp
import pytest

from dsec import api, link
from dsec.config import Config
from dsec.dsecctld.identity import Tokens
from dsec.dsecctld.routes import build_app
from dsec.errors import PermissionDenied, Unauthenticated
from dsec.states import State

ROUTES = [route for route in vars(api).values() if isinstance(route, api.Route)]


@pytest.fixture
async def tcp(new_rig, caplog):
    caplog.set_level(logging.INFO)
    rig = await new_rig('[controller]\nlisten = "127.0.0.1:0"')
    return rig, re.search(r"http://\S+", caplog.text)[0]


async def test_over_tcp_nothing_but_health_answers_without_a_token(tcp):
    _, url = tcp
    served = build_app(SimpleNamespace(config=Config(), tokens=Tokens())).router.routes()
    targets = [(route.method, route.resource.canonical) for route in served]
    assert ("GET", link.PATH) in targets
    for method, path in targets:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            target = url + re.sub(r"\{.*?\}", "1", path)
            async with aiohttp.request(method, target, headers=headers) as response:
                assert response.status == (200 if path == api.HEALTH.path else 401), path


async def test_a_ticket_names_the_address_that_its_caller_can_reach(tcp):
    rig, url = tcp
    node = await rig.node(tcp_url="http://node.invalid:6818")
    await rig.submit()
    await node.start()
    token = rig.home.token.read_text()
    chunk = await rig.call(api.OUTPUT, job_id=1, index=0, wait_s=30, url=url, token=token)
    assert chunk.ticket.url == "http://node.invalid:6818"


async def test_the_owners_token_is_private_and_lasts_until_its_file_is_removed(rig):
    token = rig.home.token.read_text().strip()
    assert stat.S_IMODE(rig.home.token.stat().st_mode) == 0o600
    assert token not in str(rig.sql("SELECT * FROM tokens"))
    await rig.restart()
    assert await rig.submit(token=token, nice=-1) == 1
    rig.home.token.unlink()
    await rig.restart()
    with pytest.raises(Unauthenticated):
        await rig.submit(token=token)
    assert await rig.submit(token=rig.home.token.read_text()) == 2


async def test_a_user_sees_and_touches_only_their_own_jobs(rig):
    await rig.add_users("ada", "bob")
    await rig.submit(token="ada")
    await rig.submit(token="bob")
    for route in (route for route in ROUTES if "{job_id}" in route.path):
        task = {"index": 0} if "{index}" in route.path else {}
        with pytest.raises(PermissionDenied):
            await rig.call(route, job_id=1, token="bob", **task)
    for fields in ({"ids": ("1",)}, {"users": ("ada",)}):
        with pytest.raises(PermissionDenied):
            await rig.call(api.STEER, action="cancel", token="bob", **fields)
    assert [entry[0] for entry in await rig.queue(token="bob")] == [2]
    assert await rig.tasks(token="bob", users=("ada",)) == []
    assert await rig.steer("cancel", states=(State.PENDING,), token="bob") == 1
    assert await rig.steer("retry", names=("test",), token="ada") == 0
    assert await rig.states() == [State.PENDING, State.CANCELLED]


async def test_only_admins_run_the_cluster_or_jump_the_queue(rig):
    await rig.add_users("ada")
    for request in (
        rig.call(api.DRAIN, nodes=("a",), drain=True, token="ada"),
        rig.call(api.QUIESCE, token="ada"),
        rig.submit(nice=-1, token="ada"),
        rig.submit(output="/srv/out", token="ada"),  # She has no Unix account.
    ):
        with pytest.raises(PermissionDenied):
            await request
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        await rig.dial(token="ada")


def test_the_kernel_says_who_calls_on_the_unix_socket(new_cluster, new_terminal, other_user):
    cluster = new_cluster()
    stranger = new_terminal(cluster, other_user)
    cluster.run("dsub --hold --image host --wrap true")
    stranger.run("USER=root LOGNAME=root dsub --hold --image host --wrap true")
    assert stranger.run("dq -h -o '%i %u'").stdout.split() == ["2", other_user.name]
    assert "another user" in stranger.run("dcancel 1 2>&1 || true").stdout


def test_an_ordinary_users_cluster_is_closed_to_other_users(new_cluster, new_terminal, other_user):
    cluster = new_cluster(user=other_user)
    third = new_terminal(cluster, other_user._replace(uid=other_user.uid - 1))
    assert f"{other_user.name}'s own" in third.run("dq 2>&1 || true").stdout
    assert new_terminal(cluster).run("dinfo").stdout
