import base64
import io
import json
import random
from urllib.parse import parse_qs

import pytest

from dsec.config import RegistryConfig
from dsec.errors import InvalidRequest, NotFound, PermissionDenied, Unavailable
from dsec.registry import client
from dsec.registry.manifests import Blob
from dsec.registry.reference import parse_reference
from dsec.stacks import Credentials
from tests.support.oci import mock_registry, tar

LOGIN = Credentials(username="ada", password="sécret")
BASIC = "Basic " + base64.b64encode("ada:sécret".encode()).decode()
DATA = random.Random(0).randbytes(300_000)


@pytest.fixture
def registry():
    with mock_registry() as server:
        server.image = server.blobs.image(tar("a"))["digest"]
        server.blob = Blob(server.blobs.add("", DATA)["digest"], len(DATA))
        yield server


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The client's pauses are noted, and take no time."""
    noted, sleep = [], client.asyncio.sleep

    async def note(seconds):
        noted.extend([seconds] if seconds else [])
        await sleep(0)

    monkeypatch.setattr(client.asyncio, "sleep", note)
    return noted


async def resolve(registry, name="team/app", login=None, **config):
    reference = parse_reference(f"{registry.address}/{name}")
    return (await client.resolve(reference, login, RegistryConfig(**config))).manifest


async def download(registry, login=None, **config):
    target, counts = io.BytesIO(), []
    async with client.open_repository(registry.address, "a", login, RegistryConfig(**config)) as it:
        await it.download(registry.blob, target, counts.append)
    assert sum(counts) == len(DATA)
    return target.getvalue()


def require_basic(request):
    if request.headers["Authorization"] != BASIC:
        return request.answer(401, headers={"WWW-Authenticate": 'Basic realm="x"'})
    return False


async def test_an_index_resolves_to_the_image_for_this_machine(registry):
    blobs = registry.blobs
    foreign = blobs.image(tar("b"), architecture="mips", tag=None)
    blobs.index(foreign, blobs.tags["latest"], tag="both")
    blobs.index(foreign, tag="foreign")
    assert await resolve(registry, "a:both") == registry.image
    with pytest.raises(InvalidRequest, match="a:foreign: the image is for linux/mips, not for"):
        await resolve(registry, "a:foreign")
    with pytest.raises(NotFound, match=r"a:none: .*404 \('manifest unknown'\)"):
        await resolve(registry, "a:none")


async def test_a_manifest_must_have_the_digest_that_was_asked_for(registry):
    registry.blobs[registry.image] += b" "
    with pytest.raises(InvalidRequest, match="came with the digest"):
        await resolve(registry, f"a@{registry.image}")


async def test_a_password_is_given_when_it_is_asked_for(registry):
    registry.intercept = require_basic
    assert await resolve(registry, login=LOGIN) == registry.image
    with pytest.raises(PermissionDenied, match="it needs a login"):
        await resolve(registry)


@pytest.mark.parametrize("login", [None, LOGIN, Credentials(identity_token="mine")])
async def test_a_token_is_fetched_from_the_realm(registry, login):
    with mock_registry() as realm:
        challenge = f'Bearer realm="http://{realm.address}/token",service="a, b"'
        realm.intercept = lambda r: r.answer(200, json.dumps({"access_token": "T"}).encode())
        registry.intercept = lambda r: (
            r.headers["Authorization"] != "Bearer T"
            and r.answer(401, headers={"WWW-Authenticate": challenge})
        )
        assert await resolve(registry, login=login) == registry.image
    (asked,) = realm.requests
    fields = parse_qs(asked.body.decode() or asked.path.partition("?")[2])
    assert (fields["scope"], fields["service"]) == (["repository:team/app:pull"], ["a, b"])
    assert asked.headers["Authorization"] == (BASIC if login is LOGIN else None)
    assert fields.get("refresh_token") == (["mine"] if login and login.identity_token else None)


async def test_a_redirect_elsewhere_goes_without_the_login(registry):
    with mock_registry(registry.blobs) as storage:
        signed = f"/{registry.blob.digest}?signature=a%2Fb%3D"
        moved = {"Location": f"http://{storage.address}{signed}"}
        registry.intercept = lambda r: require_basic(r) or r.answer(307, headers=moved)
        assert await download(registry, LOGIN) == DATA
        assert [(r.path, r.headers["Authorization"]) for r in storage.requests] == [(signed, None)]

        storage.intercept = require_basic
        with pytest.raises(PermissionDenied):
            await download(registry, LOGIN)


async def test_retry_after_is_heeded_unless_it_is_too_long(registry, pauses):
    waits = ["3", "2"]
    registry.intercept = lambda r: waits and r.answer(429, headers={"Retry-After": waits.pop()})
    assert await resolve(registry) == registry.image
    assert pauses == [2, 3]
    waits.append("3600")
    with pytest.raises(Unavailable, match=r"429.*try again in 3600 s"):
        await resolve(registry)


async def test_a_registry_that_keeps_failing_is_given_up(registry):
    registry.intercept = lambda r: r.answer(503)
    with pytest.raises(Unavailable, match="503"):
        await download(registry)
    assert len(registry.requests) == 6


async def test_a_broken_download_goes_on_where_it_broke(registry):
    def break_off(request):
        start = int(request.headers.get("Range", "bytes=0-")[6:-1])
        length = {"Content-Length": len(DATA) - start}
        return request.answer(206 if start else 200, DATA[start : start + 30_000], length)

    registry.intercept = break_off
    assert await download(registry) == DATA
    assert len(registry.requests) >= 10


@pytest.mark.parametrize("wrong", [DATA[::-1], DATA + b"x", DATA[:-1]], ids=range(3))
async def test_a_blob_with_the_wrong_digest_is_refused(registry, wrong):
    registry.blobs[registry.blob.digest] = wrong
    with pytest.raises(InvalidRequest, match="wrong digest"):
        await download(registry)


async def test_a_mirror_comes_first_and_never_sees_the_login(registry):
    with mock_registry(registry.blobs) as mirror:
        mirrors = {registry.address: (f"http://{mirror.address}",)}
        assert await download(registry, LOGIN, mirrors=mirrors) == DATA
        assert registry.requests == []
        for fault in (require_basic, lambda r: r.answer(200, DATA[::-1]), lambda r: r.answer(500)):
            mirror.intercept = fault
            assert await download(registry, LOGIN, mirrors=mirrors) == DATA
        assert not any(request.headers["Authorization"] for request in mirror.requests)


async def test_plain_http_must_be_allowed_off_loopback(registry, monkeypatch):
    monkeypatch.setattr("dsec.registry.endpoint.is_loopback", lambda url: False)
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(InvalidRequest, match=r"does not speak TLS.*`insecure`"):
        await resolve(registry)
    assert await resolve(registry, insecure=(registry.address,)) == registry.image
