import asyncio

import aiohttp
import pytest

from dsec import api
from tests.support.clients import run_checks, start_gateway
from tests.support.waiting import wait_until

MODULE = "dsec.contrib.sandbox_fusion"


async def test_a_caller_needs_a_token_and_what_is_unsupported_is_named(cluster):
    _, url = start_gateway(cluster, MODULE)
    token = cluster.output("dproject token create fusion").strip()
    echo = {"code": "cat; exit 3", "language": "bash", "stdin": "hi", "memory_limit_MB": 64}

    async def post(body, token=token, path="/run_code"):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        async with aiohttp.request("POST", url + path, json=body, headers=headers) as response:
            return response.status, await response.json()

    _, reply = await post(echo)
    ran = reply["run_result"]
    assert (reply["status"], ran["return_code"], ran["stdout"]) == ("Failed", 3, "hi")
    assert {task["user"] for task in cluster.json("dq --json")} == {"fusion"}
    for asked, status, words in [
        (post(echo, token=""), 401, "needs a DSec token"),
        (post(echo, token="wrong"), 401, "does not know"),
        (post({"code": 1}), 400, "$.code"),
        (post(echo | {"language": "lean"}), 400, "no language 'lean'"),
        (post(echo | {"files": {"a": "!"}}), 400, "not base64"),
        (post(echo | {"fetch_files": ["a"]}), 422, "fetch_files"),
        (post({}, path="/run_jupyter"), 501, "/run_jupyter"),
    ]:
        got, reply = await asked
        assert (got, words in reply["detail"]) == (status, True), reply


async def test_the_platforms_failure_has_the_status_that_verl_tries_again(new_cluster):
    cluster = new_cluster()
    _, url = start_gateway(cluster, MODULE)
    headers = {"Authorization": f"Bearer {cluster.output('dproject token create verl').strip()}"}
    cluster.run("dctl drain node1 --reason test")

    def cancel_its_worker():
        wait_until(lambda: cluster.call(api.QUEUE, api.TaskFilter()))
        cluster.call(api.STEER, api.Steering(action="cancel", users=("verl",)))

    body = {"code": "pass", "language": "python"}
    async with aiohttp.ClientSession(headers=headers) as session:
        response, _ = await asyncio.gather(
            session.post(f"{url}/run_code", json=body), asyncio.to_thread(cancel_its_worker)
        )
        assert (response.status, (await response.json())["status"]) == (504, "SandboxError")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_its_own_client_gets_right_answers(cluster):
    _, url = start_gateway(cluster, MODULE)
    token = cluster.output("dproject token create verl").strip()
    endpoint = url.replace("://", f"://dsec:{token}@")
    verdict = run_checks(
        cluster,
        "sandbox-fusion==0.3.7",
        "check_sandbox_fusion.py",
        SANDBOX_FUSION_ENDPOINT=endpoint,
    )
    assert verdict.startswith("9 passed"), verdict
