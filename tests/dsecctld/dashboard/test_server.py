import hashlib
import re
import time
from types import SimpleNamespace

import aiohttp
import pytest

from dsec import api, link
from dsec.certificates import self_signed
from dsec.config import load_config
from dsec.dsecctld.dashboard import logins
from dsec.dsecctld.dashboard.server import build_app
from dsec.errors import InvalidRequest, Unauthenticated, Unsupported
from dsec.states import State
from dsec.tls import pinned_context
from tests.support.sandboxes import eventually
from tests.support.servers import loopback


async def fetch(url, headers=None, method="GET"):
    async with aiohttp.request(method, url, headers=headers) as response:
        await response.read()
        return response


async def log_in(rig, token=""):
    url = (await rig.call(api.DASHBOARD_LINK, token=token)).url
    page = await fetch(url)
    (cookie,) = page.cookies.values()
    key = re.search(r'name="key" content="(.+)"', await page.text())[1]
    base = url.partition("/login")[0]

    async def data(path, status=200):
        response = await fetch(f"{base}/data/{path}", {"Authorization": f"Bearer {key}"})
        assert response.status == status, await response.text()
        return await response.json()

    return SimpleNamespace(link=url, base=base, page=page, cookie=cookie, key=key, data=data)


async def test_nothing_opens_without_credentials_and_a_cookie_opens_no_data(rig):
    await rig.submit()
    login = await log_in(rig)
    cookie = {"Cookie": f"{login.cookie.key}={login.cookie.value}"}
    routes = build_app(SimpleNamespace(cluster_id="")).router.routes()
    assert {route.method for route in routes} == {"GET", "HEAD"}

    for path in {route.resource.canonical for route in routes}:
        url = login.base + path.format(name="main.js", job_id=1, index=0)
        assert (await fetch(url)).status == 401
        assert (await fetch(url, cookie)).status == (401 if "/data/" in path else 200)
        for wrong in (login.cookie.value, f"0{login.key}", "é.é"):
            assert (await fetch(url, {"Authorization": f"Bearer {wrong}"})).status == 401
    assert (await fetch(login.link)).status == 401
    assert login.cookie["httponly"]
    assert "default-src 'none'" in login.page.headers["Content-Security-Policy"]
    with pytest.raises(Unauthenticated, match="does not know the token"):
        await rig.call(api.QUEUE, token=login.key)


async def test_a_login_shows_what_its_token_may_see_and_ends_with_it(rig):
    sha256 = hashlib.sha256(b"ada").hexdigest()
    await rig.call(api.ISSUE_TOKEN, sha256=sha256, user="ada")
    others, others_ended = await rig.submit(), await rig.submit()
    own, own_ended = await rig.submit("ada"), await rig.submit("ada")
    await rig.steer("cancel", others_ended, own_ended)
    login = await log_in(rig, "ada")

    queue = await login.data("queue")
    assert ([job["id"] for job in queue["jobs"]], queue["states"]) == ([own], {"PENDING": 1})
    assert [job["id"] for job in (await login.data("ended"))["jobs"]] == [own_ended]
    for part in ("", "/map", "/tasks?indices=0", "/tasks/0", "/tasks/0/output"):
        await login.data(f"jobs/{own}{part}")
        await login.data(f"jobs/{others}{part}", 403)
    await rig.call(api.REVOKE_TOKENS, users=("ada",))
    await login.data("queue", 401)


async def test_a_login_outlasts_a_restart_and_not_its_time(rig, monkeypatch):
    login = await log_in(rig)
    await rig.restart()

    async def answers():
        try:
            return await login.data("viewer")
        except aiohttp.ClientConnectionError:
            return None

    await eventually(answers)
    url = (await rig.call(api.DASHBOARD_LINK)).url
    monkeypatch.setattr(logins, "time", SimpleNamespace(time=lambda: time.time() + logins.LOGIN_S))
    assert "expired" in (await login.data("viewer", 401))["message"]
    assert (await fetch(url)).status == 401


async def test_the_map_sends_each_end_once_and_follows_a_retry(rig):
    node, login = await rig.node(cpus=1), await log_in(rig)
    job = await rig.submit(array="0-32767")
    first = await node.start()
    await node.report_end(first, State.FAILED, exit_code=1, result=b"12345678901234567890")
    await node.expect(link.Forget)
    await node.start()
    await rig.steer("hold", job)
    await rig.steer("cancel", f"{job}_[100-199]")

    found = await login.data(f"jobs/{job}/map")
    assert found["ended"] == {"FAILED": "0", "CANCELLED": "100-199"}
    assert found["unfinished"] == {"RUNNING": "1", "PENDING": "2-99,200-32767"}
    (row,) = (await login.data("queue"))["jobs"]
    assert row["reasons"] == {"JobHeldUser": 32666}
    assert (await login.data(f"jobs/{job}/tasks/0"))["task"]["result"] == "12345678901234567890"

    await rig.steer("retry", f"{job}_0")
    again = await login.data(f"jobs/{job}/map?after={found['after']}")
    assert again["ended"] == {}
    assert again["unfinished"]["PENDING"] == "0,2-99,200-32767"


async def test_the_history_is_paged_and_searched_as_text(rig):
    jobs = [await rig.submit(name="100%" if number == 3 else "Sweep") for number in range(22)]
    await rig.steer("cancel", *jobs)
    login = await log_in(rig)

    first = await login.data("ended")
    rest = await login.data(f"ended?before={first['before']}")
    assert [job["id"] for job in first["jobs"] + rest["jobs"]] == jobs[::-1]
    assert rest["before"] == 0
    assert [job["id"] for job in (await login.data("ended?text=%25"))["jobs"]] == [jobs[3]]


async def test_a_port_that_is_taken_fails_the_link_and_not_the_controller(new_rig):
    with loopback() as taken:
        taken.listen()
        rig = await new_rig(f'[dashboard]\nlisten = "127.0.0.1:{taken.getsockname()[1]}"\n')
        with pytest.raises(Unsupported, match="can't serve the dashboard"):
            await rig.call(api.DASHBOARD_LINK)
    await (await log_in(rig)).data("nodes")


async def test_it_speaks_tls_with_the_sites_certificate(new_rig, tmp_path):

    pair = self_signed("dashboard")
    (tmp_path / "site.pem").write_text(pair.certificate + pair.key)
    rig = await new_rig(f'[dashboard]\ncertificate_file = "{tmp_path}/site.pem"\n')
    url = (await rig.call(api.DASHBOARD_LINK)).url
    async with aiohttp.ClientSession() as session:
        page = await session.get(url, ssl=pinned_context(pair.fingerprint))
    assert (url[:8], [cookie["secure"] for cookie in page.cookies.values()]) == (
        "https://",
        [True],
    )


def test_it_is_never_served_off_loopback_in_the_clear(tmp_path):
    (tmp_path / "dsec.toml").write_text('[dashboard]\nlisten = "0.0.0.0:8080"')
    with pytest.raises(InvalidRequest, match="needs a certificate_file"):
        load_config(tmp_path / "dsec.toml")
