import asyncio

import pytest

from dsec import api
from dsec.errors import (
    Conflict,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    PermissionDenied,
    Unauthenticated,
)
from tests.dsecctld.projects.lab import issue


async def test_a_token_works_from_its_issue_to_its_revocation_across_restarts(rig):
    info = await issue(rig, "hers", user="ada", key="request")
    assert await issue(rig, "hers", user="ada", key="request") == info
    await rig.restart()
    await rig.submit(token="hers")
    assert [task.user for task in await rig.tasks()] == ["ada"]
    assert await rig.call(api.REVOKE_TOKENS, ids=(info.id,)) == [info]
    for _ in range(2):
        with pytest.raises(Unauthenticated):
            await rig.queue(token="hers")
        await rig.restart()


async def test_a_user_manages_only_their_own_tokens(rig):
    hers = await issue(rig, "hers", user="ada")
    await issue(rig, "his", user="bob")
    await issue(rig, "his second", token="his")
    assert [info.user for info in await rig.call(api.TOKENS, token="his")] == ["bob", "bob"]
    with pytest.raises(PermissionDenied):
        await issue(rig, "new", user="ada", token="his")
    with pytest.raises(Conflict):
        await issue(rig, "hers", token="his")
    with pytest.raises(PermissionDenied):
        await rig.call(api.REVOKE_TOKENS, users=("ada",), token="his")
    with pytest.raises(NotFound):
        await rig.call(api.REVOKE_TOKENS, ids=(hers.id,), token="his")
    assert len(await rig.call(api.REVOKE_TOKENS, users=("bob",), token="his")) == 2
    assert await rig.call(api.TOKENS, token="hers") == [hers]


async def test_a_members_token_cannot_touch_its_users_stronger_ones(rig):
    strong = await issue(rig, "strong", user="ada")
    weak = await issue(rig, "weak", user="ada", role="member")
    assert await rig.call(api.TOKENS, token="weak") == [weak]
    with pytest.raises(NotFound):
        await rig.call(api.REVOKE_TOKENS, ids=(strong.id,), token="weak")
    assert await rig.call(api.REVOKE_TOKENS, users=("ada",), token="weak") == [weak]
    assert await rig.call(api.TOKENS, token="strong") == [strong]


async def test_a_request_that_waited_through_a_revocation_gets_no_ticket(rig):
    await issue(rig, "hers", user="ada")
    node = await rig.node()
    await rig.create(token="hers")
    waiting = asyncio.create_task(rig.ready(1, token="hers"))
    await rig.queue(token="hers")
    await rig.call(api.REVOKE_TOKENS, users=("ada",))
    await node.start()
    with pytest.raises(Unauthenticated):
        await waiting


async def test_an_admins_new_token_has_no_admin_rights_and_the_clusters_own_stays(rig):
    info = await issue(rig, "mine")
    with pytest.raises(PermissionDenied):
        await rig.call(api.QUIESCE, token="mine")
    assert await rig.call(api.REVOKE_TOKENS, users=(info.user,)) == [info]
    [own] = await rig.call(api.TOKENS)
    with pytest.raises(Conflict, match="cluster's own"):
        await rig.call(api.REVOKE_TOKENS, ids=(own.id,))


async def test_bad_names_empty_filters_and_too_many_tokens_are_refused(rig):
    with pytest.raises(InvalidRequest, match="no name"):
        await issue(rig, "x", user="ada lovelace")
    with pytest.raises(InvalidRequest, match="which tokens"):
        await rig.call(api.REVOKE_TOKENS)
    for number in range(100):
        await issue(rig, str(number), user="ada")
    with pytest.raises(LimitExceeded):
        await issue(rig, "x", user="ada")
