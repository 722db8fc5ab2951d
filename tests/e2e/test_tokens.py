"""dproject token, and what one user's token gives of another's sandboxes: nothing."""

import re

import aiohttp
import pytest

from dsec import api
from dsec.errors import PermissionDenied
from libdsec import DSecClient, DSecContainerRunArgs
from libdsec.transport.blocking import Connection


def test_a_token_is_shown_once_stored_nowhere_and_revoked_at_once(cluster):
    token = cluster.output("dproject token create grace --comment trainer").strip()
    her = f"DSEC_TOKEN={token}"
    (listed,) = cluster.json(f"{her} dproject token list --json")
    assert (listed["user"], listed["uid"], listed["comment"]) == ("grace", None, "trainer")
    assert listed["id"] in cluster.output("dproject token list --user grace")

    cluster.run(f"{her} dsub --wait --image host --wrap true")
    assert "no Unix account" in cluster.refused(f"{her} dsub --wrap true")
    assert "owner and root" in cluster.refused(f"{her} dproject token create alan")
    files = [*cluster.home.database.parent.iterdir(), *cluster.home.logs.iterdir()]
    assert not [file for file in files if token.encode() in file.read_bytes()]

    cluster.run(f"dproject token revoke {listed['id']}")
    assert "has been revoked" in cluster.refused(f"{her} dq")


@pytest.mark.parametrize("over_tcp", [False, True])
async def test_another_users_token_cannot_see_command_or_stop_a_sandbox(new_cluster, over_tcp):
    listen = 'listen = "127.0.0.1:0"\n'
    cluster = new_cluster(config=f"[controller]\n{listen}[node]\n{listen}")
    log = (cluster.home.logs / "dsecctld.log").read_text()
    url = re.search(r"http://[\d.:]+", log)[0] if over_tcp else cluster.url
    hers, his = (cluster.output(f"dproject token create {user}").strip() for user in ("ada", "bob"))

    async with DSecClient(url, hers) as ada, DSecClient(url, his) as bob:
        args = DSecContainerRunArgs(name="rollout")
        sandbox = await ada.run_container(args, key="k")
        await sandbox.write_file("/answer", b"42")

        assert await bob.list_sandboxes(name="rollout") == []
        assert await bob.stop(name="rollout") == 0
        for call in (bob.attach, bob.stop):
            with pytest.raises(PermissionDenied):
                await call(sandbox.id)
        for command in ("dexec {} -- cat /answer", "dcp {}:/answer .", "dlog {}", "dcancel {}"):
            line = f"DSEC_URL={url} DSEC_TOKEN={his} {command.format(sandbox.id)}"
            assert "another user" in cluster.refused(line)

        own = await bob.run_container(args, key="k")
        assert (await own.run_shell("cat /answer")).exit_code == 1
        if over_tcp:
            with Connection(url, token=his) as connection:
                (info,) = connection.call(api.READY, api.Readiness(ids=(own.id,)))
            renamed = f"{sandbox.id}.{info.ticket.token.partition('.')[2]}"
            for token in (his, renamed):
                headers = {"Authorization": f"Bearer {token}"}
                target = info.ticket.url + api.LIVE_OUTPUT.path
                async with aiohttp.request("GET", target, headers=headers) as response:
                    assert response.status == 401
        assert await sandbox.read_file("/answer") == b"42"
