"""Ingresses: what passes through them, what does not, and what their loss costs."""

import asyncio
import json
import os
import re
import ssl
from base64 import urlsafe_b64decode, urlsafe_b64encode
from types import SimpleNamespace

import aiohttp
import pytest

from benchmarks.harness.ports import free_ports
from dsec import api
from dsec.config import Config
from dsec.dsecctld.identity import Tokens
from dsec.dsecctld.routes import build_app
from dsec.errors import Unauthenticated, Unavailable
from libdsec import DSecClient, DSecContainerRunArgs
from libdsec.transport.blocking import Connection
from tests.support.cables import cables
from tests.support.sites import new_site


@pytest.fixture(scope="module")
def site():
    with new_site() as site:
        site.join("far")
        yield site


@pytest.fixture(autouse=True)
def _trust(site, monkeypatch):
    monkeypatch.setenv("DSEC_CA", str(site.head.home.ca))


def start_ingress(site, name, listen="127.0.0.1:0"):
    process = site.head.start(f"exec dsecingress {name}.json --listen {listen}")
    return process, re.search(r"https://\S+", process.stderr.readline())[0]


async def test_calls_go_through_an_ingress_and_act_once_when_another_takes_its_place(site):
    site.enrol("edge", "--ingress 127.0.0.1")
    first, url = start_ingress(site, "edge")
    spare = f"127.0.0.1:{free_ports(1)[0]}"
    async with DSecClient(f"{url},https://{spare}", site.token) as trainer:
        sandbox = await trainer.run_container(DSecContainerRunArgs())
        await sandbox.write_file("/large", data := os.urandom(3 << 20))
        assert await sandbox.read_file("/large") == data

        with Connection(url, site.token) as connection:
            (info,) = connection.call(api.READY, api.Readiness(ids=(sandbox.id,)))
        way, _, route = info.ticket.url.rpartition("/")
        assert way == f"{url}/v1/via"
        Connection(info.ticket.url, info.ticket.token).call(api.GUARDING, api.Nothing())
        with pytest.raises(Unauthenticated, match="not a ticket"):
            Connection(info.ticket.url, site.token).call(api.GUARDING, api.Nothing())
        altered = urlsafe_b64encode(urlsafe_b64decode(f"{route}==")[:-1] + b"x").decode()
        with pytest.raises(Unauthenticated, match="no way to a node"):
            Connection(f"{way}/{altered}", info.ticket.token).call(api.GUARDING, api.Nothing())
        with pytest.raises(Unauthenticated, match="needs a token"):
            Connection(url, "").call(api.NODES, api.Nothing())

        script = "echo ran >>/count; until [ -e /go ]; do sleep 0.05; done; cat /count"
        running = asyncio.ensure_future(sandbox.run_shell(script))
        await sandbox.run_shell("until [ -e /count ]; do sleep 0.05; done")
        first.kill()
        first.wait()
        _, url = start_ingress(site, "edge", spare)
        await sandbox.write_file("/go", b"")
        assert (await running).stdout == "ran\n"
        await sandbox.stop()

    site.head.run("dsec revoke edge")
    with pytest.raises(Unauthenticated, match="revoked"):
        Connection(url, site.token).call(api.NODES, api.Nothing())


def test_an_ingress_leaves_a_silent_controller_for_one_that_serves(site):
    file = site.enrol("lookout", "--ingress 127.0.0.1")
    with cables() as laid:
        first = f"https://127.0.0.1:{laid.lay(int(site.url.rpartition(':')[2]), 'first')}"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"urls": [first, site.url]}))
        with Connection(start_ingress(site, "lookout")[1], site.token) as connection:
            before = connection.call(api.PARTITIONS, api.Nothing())
            laid.cut("first")
            # Left on the open connection, it would fail when the client's patience ends.
            assert connection.call(api.PARTITIONS, api.Nothing()) == before


async def test_an_ingress_lends_its_own_credentials_to_no_route(site):
    site.enrol("porch", "--ingress 127.0.0.1")
    _, url = start_ingress(site, "porch")
    served = build_app(SimpleNamespace(config=Config(), tokens=Tokens())).router.routes()
    targets = [(route.method, route.resource.canonical) for route in served]
    targets.append(("GET", f"/v1/via/{{route}}{api.GUARDING.path}"))
    context = ssl.create_default_context(cafile=site.head.home.ca)
    async with aiohttp.ClientSession() as session:
        for method, path in targets:
            target = url + re.sub(r"\{.*?\}", "1", path)
            async with session.request(method, target, ssl=context) as response:
                assert response.status == (200 if path == api.HEALTH.path else 401), path


@pytest.mark.slow
def test_the_commands_work_through_an_ingress(site):
    site.enrol("door", "--ingress 127.0.0.1")
    client = site.client(start_ingress(site, "door")[1])
    client.write("workspace/large", data := os.urandom(5 << 20))
    script = "echo live; until [ -e /go ]; do sleep 0.05; done"
    job = int(
        client.output(f"dsub --parsable --workspace ./workspace --collect large --wrap '{script}'")
    )
    assert client.start(f"dlog -f {job}").stdout.readline() == "live\n"
    client.run(f"dexec {job} -- touch /go", check=False)
    site.head.wait(job)
    client.run(f"dcp {job}: got")
    assert next(client.folder.glob("got/**/large")).read_bytes() == data
    assert "is for the ingress door" in site.host().refused(
        f"dsec join {site.head.folder}/door.json"
    )


@pytest.mark.slow
async def test_a_new_ingress_carries_calls_while_the_controller_is_away(site):
    site.enrol("gate", "--ingress 127.0.0.1")
    first, url = start_ingress(site, "gate")
    async with DSecClient(url, site.token) as trainer:
        sandbox = await trainer.run_container(DSecContainerRunArgs())
        site.head.kill("dsecctld")
        first.kill()
        first.wait()
        start_ingress(site, "gate", url.removeprefix("https://"))
        assert (await sandbox.run_shell("echo here")).stdout == "here\n"
        with pytest.raises(Unavailable, match="reaches no controller"):
            Connection(url, site.token, retry_s=0).call(api.NODES, api.Nothing())
        site.head.up()
        await sandbox.stop()
