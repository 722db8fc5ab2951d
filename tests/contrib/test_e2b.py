import sys

import aiohttp
import pytest

from tests.support.clients import run_checks, start_gateway

MODULE = "dsec.contrib.e2b"


def token_of(cluster, user):
    return cluster.output(f"dproject token create {user}").strip()


async def test_a_sandbox_is_its_owners_alone_and_its_timeout_outlasts_the_gateway(cluster):
    flags = ("--state", "leases.db", "--network", "none")
    gateway, url = start_gateway(cluster, MODULE, *flags)
    hers, his = token_of(cluster, "e2b-ada"), token_of(cluster, "e2b-bob")

    async def ask(token, method, path, body=None, **headers):
        headers |= {"X-API-Key": token, "X-Access-Token": token}
        async with aiohttp.request(method, url + path, json=body, headers=headers) as response:
            return response.status, await response.json(content_type=None)

    wanted = {"templateID": "base", "metadata": {"a=b": "<c>"}}
    for stranger in ("", "wrong"):
        assert (await ask(stranger, "POST", "/v2/sandboxes", wanted))[0] == 401
    _, made = await ask(hers, "POST", "/v2/sandboxes", wanted)
    path, inside = f"/sandboxes/{made['sandboxID']}", {"E2b-Sandbox-Id": made["sandboxID"]}
    assert [task["user"] for task in cluster.json("dq --json")] == ["e2b-ada"]
    assert await ask(his, "GET", "/v2/sandboxes") == (200, [])
    assert (await ask(his, "DELETE", path))[0] == 404
    assert (await ask(his, "GET", "/health", **inside))[0] == 502
    assert (await ask(hers, "GET", "/health", **inside))[0] == 204
    assert (await ask(hers, "POST", f"{path}/timeout", {"timeout": -1}))[0] == 400
    second = [sys.executable, "-m", MODULE, *flags, "--listen", "127.0.0.1:0"]
    assert "a --state of its own" in cluster.refused(second)

    _, kept = await ask(hers, "POST", "/v2/sandboxes", wanted)
    await ask(hers, "POST", f"{path}/timeout", {"timeout": 1})
    gateway.kill()
    gateway.wait()
    _, url = start_gateway(cluster, MODULE, *flags)
    _, found = await ask(hers, "GET", f"/sandboxes/{kept['sandboxID']}")
    assert (found["endAt"], found["metadata"]) == (kept["endAt"], wanted["metadata"])
    cluster.wait_for_state(made["sandboxID"], "COMPLETED")

    cluster.run("dproject token revoke --user e2b-ada")
    assert (await ask(hers, "GET", f"/sandboxes/{kept['sandboxID']}"))[0] == 401
    assert "Traceback" not in (cluster.folder / "gateway.log").read_text()


@pytest.mark.slow
async def test_a_timeout_that_falls_while_the_node_is_away_holds_once_it_is_back(new_cluster):
    cluster = new_cluster()
    _, url = start_gateway(cluster, MODULE, "--state", "leases.db", "--network", "none")
    async with aiohttp.ClientSession(url, headers={"X-API-Key": token_of(cluster, "rl")}) as http:
        made = await http.post("/sandboxes", json={"templateID": "base", "autoPause": True})
        sandbox_id = (await made.json())["sandboxID"]
        cluster.kill("node1")
        assert (await http.post(f"/sandboxes/{sandbox_id}/timeout", json={"timeout": 0})).ok
        # It waits its turn, so the timeout's own pause has failed before it does.
        assert (await http.post(f"/sandboxes/{sandbox_id}/pause")).status == 500
    cluster.up()
    cluster.wait_for_state(sandbox_id, "PAUSED")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_its_own_client_works_with_only_its_variables_changed(cluster):
    _, url = start_gateway(cluster, MODULE, "--state", "leases.db")
    variables = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": token_of(cluster, "rl")}
    verdict = run_checks(cluster, "e2b==2.68.0", "check_e2b.py", **variables)
    assert verdict.startswith("13 passed"), verdict
    assert "Traceback" not in (cluster.folder / "gateway.log").read_text()
    assert cluster.json("dq --json") == []
