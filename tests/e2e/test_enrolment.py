"""Nodes that join by TLS: what they run, what they can't pass for, and their revocation."""

import json
import shutil

import aiohttp
import msgspec
import pytest

from dsec import api, link
from dsec.cluster.enrol import enrol
from dsec.cluster.status import sandbox_count
from dsec.errors import InvalidRequest, Unavailable
from dsec.tls import CONTROLLER_NAME, NODE_NAME, client_context, enrolled_context
from libdsec import DSecClient, DSecContainerRunArgs
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.blocking import Connection
from libdsec.transport.endpoint import Endpoint
from tests.support.sites import new_site
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def site():
    with new_site('[nodes."far"]\nfeatures = ["briefed"]\n') as site:
        yield site


@pytest.fixture(autouse=True)
def _trust(site, monkeypatch):
    monkeypatch.setenv("DSEC_CA", str(site.head.home.ca))


async def test_a_node_joins_serves_by_tls_and_leaves_its_results_when_it_is_revoked(site):
    far, client = site.join("far"), site.client()
    script = "seq 100000; echo kept >made.txt"
    client.run(f"dsub -W --image host -C briefed --collect made.txt --wrap '{script}'")

    async with DSecClient(site.url, site.token) as trainer:
        sandbox = await trainer.run_container(DSecContainerRunArgs())
        await sandbox.write_file("/note", b"still here")
        far.run("dsec join --restart")
        assert await sandbox.read_file("/note") == b"still here"

        # A caller on the controller's socket is sent to the node by TLS too.
        (info,) = site.head.call(api.READY, api.Readiness(ids=(sandbox.id,)))
        url, _, fingerprint = info.ticket.url.partition("#")
        with Connection(info.ticket.url, info.ticket.token) as node:
            node.call(api.GUARDING, api.Nothing())
        as_prometheus = {
            "ssl": client_context(str(site.head.home.ca)),
            "server_hostname": NODE_NAME,
        }
        async with aiohttp.request("GET", url + api.HEALTH.path, **as_prometheus) as answer:
            assert answer.status == 200
        other = Endpoint(f"{url}#{fingerprint[::-1]}", info.ticket.token)
        with pytest.raises(Unavailable, match="not the node that the ticket names"):
            Connection(f"{url}#{fingerprint[::-1]}", "ticket").call(api.GUARDING, api.Nothing())
        with pytest.raises(Unavailable, match="not the node that the ticket names"):
            await (connection := AsyncConnection(other)).call(api.GUARDING, api.Nothing())
        await connection.aclose()

        site.head.run("dsec revoke far")
        assert site.head.states(sandbox.id) == ["NODE_FAIL"]
    wait_until(lambda: far.pid("far") is None, "the revoked node to end")
    assert sandbox_count(far.home, "far") == 0
    assert "revoked" in far.refused("dsec join")
    assert far.leftovers() == []

    far.down()
    shutil.rmtree(far.home.path)
    assert client.output("dlog 1").split() == [str(n) for n in range(1, 100001)]
    assert client.output("dcp 1: got >&2; cat $(find got -name made.txt)") == "kept\n"


class Impostor:
    """Speaks to the controller with a node's certificate."""

    def __init__(self, site, name):
        credentials = enrol(site.head.call, name, replace=True)
        context = enrolled_context(credentials.pair, credentials.ca)
        self.url, self.fingerprint = site.url, credentials.pair.fingerprint
        self.tls = {"ssl": context, "server_hostname": CONTROLLER_NAME}

    async def status_of(self, session, method, path, headers=None):
        async with session.request(method, self.url + path, headers=headers, **self.tls) as answer:
            return answer.status

    async def first_order(self, session, **fields):
        offer = link.Offer(cpu_millis=1, memory_bytes=1, backends=())
        usual = {"release": "", "pid": 1, "cluster_id": "", "incarnation": "i", "offer": offer}
        hello = link.Hello(version=link.VERSION, unix_url="", **usual | fields)
        async with session.ws_connect(self.url + link.PATH, **self.tls) as socket:
            await socket.send_bytes(msgspec.msgpack.encode(hello))
            return msgspec.msgpack.decode(await socket.receive_bytes(), type=link.Orders).orders[0]


async def test_a_node_cannot_act_as_a_user_or_as_another_node(site):
    node, url = Impostor(site, "one"), "https://127.0.0.1:1"
    routes = [route for route in vars(api).values() if isinstance(route, api.Route)]
    async with aiohttp.ClientSession() as session:
        answered = set()
        for route in routes:
            path = route.path.format(job_id=1, index=0, build_id=1, schedule_id=1, digest="d")
            headers = {"Authorization": f"Bearer {site.token}"}
            if await node.status_of(session, route.method, path, headers) not in (403, 404, 405):
                answered.add(route.path)
        assert {path for path in answered if "health" not in path} == {api.BRIEFING.path}

        assert "not those of two" in (await node.first_order(session, name="two")).reason
        plain = await node.first_order(session, name="one", tcp_url="http://127.0.0.1:1")
        assert "not at https" in plain.reason
        assert isinstance(await node.first_order(session, name="one", tcp_url=url), link.Welcome)

        # The old certificate is refused even on a connection that is open.
        assert await node.status_of(session, "GET", api.BRIEFING.path) == 200
        Impostor(site, "one")
        assert await node.status_of(session, "GET", api.BRIEFING.path) == 401


async def test_a_revoked_node_cannot_make_tickets_for_the_next_of_its_name(site):
    async def key_of(node):
        async with aiohttp.ClientSession() as session:
            welcome = await node.first_order(session, name="reused", tcp_url="https://127.0.0.1:1")
        return welcome.ticket_key

    old_key = await key_of(old := Impostor(site, "reused"))
    assert await key_of(old) == old_key
    assert await key_of(Impostor(site, "reused")) != old_key


def test_a_client_is_told_why_it_does_not_trust_the_controller(site, monkeypatch, tmp_path):
    monkeypatch.setenv("DSEC_CA", "")
    with pytest.raises(Unavailable, match=r"not trusted.*set DSEC_CA"):
        Connection(site.url, site.token).call(api.NODES, api.Nothing())
    (ca := tmp_path / "ca.pem").write_text(
        site.head.home.ca.read_text(), "utf-8-sig", newline="\r\n"
    )
    for given in (str(ca), site.head.home.ca.read_text()):
        monkeypatch.setenv("DSEC_CA", given)
        with Connection(site.url, site.token) as connection:
            assert connection.call(api.HEALTH, api.Nothing()).version
    monkeypatch.setenv("DSEC_CA", __file__)
    with pytest.raises(InvalidRequest, match="holds no certificate"):
        Connection(site.url, site.token)
    with pytest.raises(InvalidRequest, match="in the clear"):
        Endpoint("http://head.invalid:6817", site.token)


@pytest.mark.slow
def test_mistakes_in_enrolling_and_joining_are_named(site):
    head, file = site.head, site.enrol("twice")
    assert "exists" in head.refused("dsec enrol twice")
    assert "--replace" in head.refused("dsec enrol twice -o other.json")
    assert "no name" in head.refused("dsec enrol ../up")
    assert "not enrolled" in head.refused("dsec revoke twice,nobody")
    assert "twice" in [each["name"] for each in head.json("dsec enrolled --json")]
    assert "controller's home" in head.refused(f"dsec join {file}")

    host = site.host('[store]\nlocation = "unmounted"\n')
    assert "chmod 600" in host.refused(f"dsec join {host.write('open.json', file.read_text())}")
    cut = host.write("cut.json", json.dumps(json.loads(file.read_text()) | {"key": ""}), 0o600)
    assert "not a file from `dsec enrol`" in host.refused(f"dsec join {cut}")
    assert "every node needs the cluster's store" in host.refused(f"dsec join {file}")
    assert "dsec join" in host.refused("dsec up")


@pytest.mark.slow
def test_enrolments_and_the_ca_outlast_the_controller_and_a_node_starts_without_it():
    with new_site() as site:
        far, ca = site.join("far"), site.head.home.ca.read_text()
        job = site.head.submit("--image host --wrap 'until [ -e /go ]; do sleep 0.1; done'")
        site.head.wait_for_state(job, "RUNNING")
        site.head.kill("dsecctld")
        far.kill("far")
        joining = far.start("dsec join")
        wait_until(lambda: "last start" in (far.home.logs / "far.log").read_text())
        site.head.up()
        assert joining.wait() == 0
        assert site.head.home.ca.read_text() == ca
        site.client().run(f"dexec {job} -- touch /go")
        assert [(t["state"], t["attempts"]) for t in site.head.wait(job)] == [("COMPLETED", 1)]


@pytest.mark.slow
def test_a_worker_task_on_an_enrolled_node_reaches_the_controller_by_tls():
    with new_site('[node]\nlisten = "127.0.0.1:0"\n') as site:
        far = site.join("far")
        ask = 'curl -sS --cacert /ca -H "Authorization: Bearer $DSEC_TOKEN" $DSEC_URL/v1/nodes'
        script = f'echo "$DSEC_CA" >/ca; {ask}'
        task = site.head.finish(f"--image host --allow-sandboxes --network host --wrap '{script}'")
        assert [node["name"] for node in json.loads(task["stdout"])] == ["far"]
        assert "containers" in far.output("dsec doctor")
