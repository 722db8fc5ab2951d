"""Resolves references and downloads blobs, from mirrors first, with retries and verified."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import IO, TypeVar

import aiohttp
from yarl import URL

from dsec import __version__
from dsec.config import RegistryConfig
from dsec.errors import (
    DSecError,
    InvalidRequest,
    NotFound,
    PermissionDenied,
    Unavailable,
    from_code,
)
from dsec.registry.endpoint import Busy, Endpoint, may_be_plain, read_document
from dsec.registry.manifests import (
    MANIFEST_TYPES,
    MAX_NESTED_INDEXES,
    Blob,
    Manifest,
    for_this_platform,
    parse_manifest,
)
from dsec.registry.reference import DOCKER_HUB, Reference
from dsec.stacks import Credentials, FromRegistry
from dsec.store.keys import digest_of

_DOCKER_HUB_HOST = "registry-1.docker.io"
_TIMEOUT = aiohttp.ClientTimeout(connect=15, sock_read=60)
_FIRST_PAUSE_S = 0.25
_TRIES = 6
# Someone waits for a submission, so it gives up sooner than a download does.
_RESOLVE_PATIENCE_S, _RESOLVE_TIMEOUT_S = 10, 45
_DOWNLOAD_PATIENCE_S = 300

_Result = TypeVar("_Result")


async def resolve(
    reference: Reference, credentials: Credentials | None, config: RegistryConfig
) -> FromRegistry:
    """Pin a reference to the manifest for this machine's platform. Errors name the reference."""
    registry, name = reference.registry, reference.repository
    try:
        async with (
            asyncio.timeout(_RESOLVE_TIMEOUT_S),
            open_repository(registry, name, credentials, config, _RESOLVE_PATIENCE_S) as repository,
        ):
            digest, _ = await repository.manifest(reference.digest or reference.tag)
    except TimeoutError:
        raise Unavailable(f"{reference}: no answer in {_RESOLVE_TIMEOUT_S} seconds") from None
    except DSecError as error:
        raise from_code(error.code, f"{reference}: {error}") from None
    return FromRegistry(registry=registry, repository=name, manifest=digest)


@asynccontextmanager
async def open_repository(
    registry: str,
    name: str,
    credentials: Credentials | None,
    config: RegistryConfig,
    patience_s: float = _DOWNLOAD_PATIENCE_S,
) -> AsyncIterator["Repository"]:
    """`patience_s` is the most that one request waits between its tries, in all."""
    async with aiohttp.ClientSession(
        timeout=_TIMEOUT,
        headers={"User-Agent": f"dsec/{__version__}", "Accept-Encoding": "identity"},
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    ) as session:
        mirrors = [_url(mirror) for mirror in config.mirrors.get(registry, ())]
        home = _url(_DOCKER_HUB_HOST if registry == DOCKER_HUB else registry)
        yield Repository(
            # The login is for the registry alone.
            [Endpoint(session, mirror, name, None) for mirror in mirrors],
            Endpoint(session, home, name, credentials),
            may_be_plain(home, config),
            patience_s,
        )


def _url(address: str) -> URL:
    try:
        return URL(address if "://" in address else f"https://{address}")
    except ValueError as error:
        raise InvalidRequest(f"{address!r} is not a registry's address: {error}") from None


class Repository:
    def __init__(
        self, mirrors: list[Endpoint], home: Endpoint, plain_allowed: bool, patience_s: float
    ) -> None:
        self._mirrors = mirrors
        self._home = home
        self._plain_allowed = plain_allowed
        self._patience_s = patience_s

    async def manifest(self, tag_or_digest: str) -> tuple[str, Manifest]:
        """The image for this platform, through any indexes, and its digest."""

        async def get(endpoint: Endpoint) -> tuple[str, Manifest]:
            accept = {"Accept": ", ".join(MANIFEST_TYPES)}
            body = await read_document(await endpoint.get(f"manifests/{tag_or_digest}", accept))
            manifest, digest = parse_manifest(body), digest_of(body)
            if ":" in tag_or_digest and digest != tag_or_digest:
                raise InvalidRequest(f"the manifest {tag_or_digest} came with the digest {digest}")
            return digest, manifest

        for _ in range(MAX_NESTED_INDEXES):
            digest, manifest = await self._anywhere(get)
            if not manifest.manifests:
                return digest, manifest
            tag_or_digest = for_this_platform(manifest.manifests).digest
        raise InvalidRequest("the image is indexes within indexes")

    async def has(self, blob: Blob) -> bool:
        """Whether it says that this caller could download the blob."""

        async def ask(endpoint: Endpoint) -> None:
            (await endpoint.get(f"blobs/{blob.digest}", {}, method="HEAD")).release()

        try:
            await self._anywhere(ask)
        except (InvalidRequest, NotFound, PermissionDenied):
            return False
        return True

    async def download(self, blob: Blob, target: IO[bytes], advance: Callable[[int], None]) -> None:
        """Into an empty file, going on where a connection broke. `advance` hears of new bytes."""
        checksum, most_bytes = hashlib.sha256(), 0

        def start_over() -> None:
            nonlocal checksum
            checksum = hashlib.sha256()
            target.seek(0)
            target.truncate()

        async def get(endpoint: Endpoint) -> None:
            nonlocal most_bytes
            rest = {"Range": f"bytes={target.tell()}-"} if 0 < target.tell() < blob.size else {}
            async with await endpoint.get(f"blobs/{blob.digest}", rest) as response:
                if response.status != 206:
                    start_over()
                async for piece in response.content.iter_any():
                    checksum.update(piece)
                    target.write(piece)
                    if target.tell() > blob.size:
                        break
                    advance(max(target.tell() - most_bytes, 0))
                    most_bytes = max(target.tell(), most_bytes)
            if target.tell() != blob.size or f"sha256:{checksum.hexdigest()}" != blob.digest:
                start_over()
                raise InvalidRequest(
                    f"{endpoint.base.authority} sent {blob.digest} with the wrong digest or size"
                )

        await self._anywhere(get, lambda: most_bytes)
        target.flush()

    async def _anywhere(
        self, get: Callable[[Endpoint], Awaitable[_Result]], progress: Callable[[], int] = int
    ) -> _Result:
        """Each round asks the mirrors, then the registry. One that got further is not counted."""
        tries, waited_s = 0, 0.0
        while True:
            reached, failures = progress(), []
            for endpoint in (*self._mirrors, self._home):
                try:
                    return await self._once(get, endpoint)
                except DSecError as error:
                    failures.append(error)
            message = "; ".join(map(str, reversed(failures)))
            asked_s = [failure.wait_s for failure in failures if isinstance(failure, Busy)]
            if not asked_s:
                raise from_code(failures[-1].code, message)
            tries, waited_s = (0, 0) if progress() > reached else (tries + 1, waited_s)
            pause_s = max(*asked_s, _FIRST_PAUSE_S * 2 ** (tries - 1))
            if tries == _TRIES or (waited_s := waited_s + pause_s) > self._patience_s:
                later = f"; it asks to try again in {max(asked_s):.0f} s" if max(asked_s) else ""
                raise from_code(failures[-1].code, message + later)
            await asyncio.sleep(pause_s)

    async def _once(
        self, get: Callable[[Endpoint], Awaitable[_Result]], endpoint: Endpoint
    ) -> _Result:
        base = endpoint.base
        try:
            return await get(endpoint)
        except aiohttp.ClientConnectorCertificateError as error:
            raise InvalidRequest(
                f"can't trust {base.authority}: {error.certificate_error}; "
                "add its authority to this machine's certificates"
            ) from None
        except aiohttp.ClientConnectorError as error:
            if endpoint is self._home and self._plain_allowed and base.scheme == "https":
                endpoint.base = base.with_scheme("http")
                return await self._once(get, endpoint)
            if isinstance(error, aiohttp.ClientSSLError):
                raise InvalidRequest(
                    f"{base.authority} does not speak TLS; if that is as it should be, "
                    "add it to `insecure` under [registry] in dsec.toml"
                ) from None
            # A download has had an answer before, so the registry is likely to come back.
            kind = Busy if self._patience_s > _RESOLVE_PATIENCE_S else Unavailable
            raise kind(f"can't reach {error.host}:{error.port}: {error.strerror}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Busy(f"{base.authority} broke off ({type(error).__name__})") from None
