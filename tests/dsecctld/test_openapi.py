import asyncio
import json
import re
from types import SimpleNamespace

from dsec import api, link
from dsec.config import Config
from dsec.dsecctld.identity import Tokens
from dsec.dsecctld.routes import build_app
from dsec.home import socket_address


async def test_the_description_has_every_route_and_only_health_is_open(rig):
    description = await rig.call(api.OPENAPI)
    operations = {
        (method.upper(), path): operation
        for path, methods in description["paths"].items()
        for method, operation in methods.items()
    }
    served = build_app(SimpleNamespace(config=Config(), tokens=Tokens())).router.routes()
    targets = {(route.method, route.resource.canonical) for route in served}
    assert operations.keys() == {t for t in targets if t[1].startswith(("/v1", "/metrics"))} - {
        ("GET", link.PATH),
        ("HEAD", link.PATH),
    }
    assert [key for key, each in operations.items() if "security" in each] == [
        ("GET", "/v1/health")
    ]
    assert len({each["operationId"] for each in operations.values()}) == len(operations)
    for section, name in re.findall(r'"#/components/(\w+)/([^"]+)"', json.dumps(description)):
        assert name in description["components"][section]
    parameters = operations["GET", api.PROGRESS.path]["parameters"]
    assert [(each["name"], each["in"], each["required"]) for each in parameters] == [
        ("job_id", "path", True),
        ("wait_s", "query", False),
    ]


async def test_a_post_acts_on_the_job_in_its_path(rig):
    await rig.submit()
    await rig.submit()
    for body, status in (({"job_id": 2, "name": "other"}, 400), ({"name": "new"}, 200)):
        async with rig.session.post("http://controller/v1/jobs/1/update", json=body) as response:
            assert response.status == status
    assert [task.name for task in await rig.tasks()] == ["new", "test"]


async def test_what_is_not_http_is_refused_and_leaves_no_traceback(rig, caplog):
    with socket_address(rig.home.socket) as address:
        reader, writer = await asyncio.open_unix_connection(address)
    writer.write(b"GET /v1/health HTTP/1.1\r\nX: \0\r\n\r\n")
    assert b" 400 " in await reader.readline()
    writer.close()
    assert "Traceback" not in caplog.text
