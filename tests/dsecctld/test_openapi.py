import json
import re
from types import SimpleNamespace

import pytest

from dsec import api, link
from dsec.config import Config
from dsec.dsecctld.identity import Tokens
from dsec.dsecctld.routes import build_app
from dsec.errors import Unavailable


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


async def test_a_controller_that_is_about_to_stop_is_alive_and_not_ready(rig):
    await rig.call(api.HEALTH, ready=True)
    await rig.call(api.QUIESCE)
    await rig.call(api.HEALTH)
    with pytest.raises(Unavailable, match="about to stop"):
        await rig.call(api.HEALTH, ready=True)
