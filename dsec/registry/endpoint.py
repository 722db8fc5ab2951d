"""Requests to one repository at one address: logging in, redirects, and what a status means."""

import base64
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.request import getproxies, proxy_bypass

import msgspec
from aiohttp import ClientResponse, ClientSession
from msgspec import Struct
from yarl import URL

from dsec.config import RegistryConfig
from dsec.errors import (
    DSecError,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    PermissionDenied,
    Unavailable,
)
from dsec.registry.manifests import MAX_DOCUMENT_BYTES
from dsec.stacks import Credentials
from dsec.tls import is_loopback
from dsec.units import format_size

_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_PARAMETER = re.compile(r'(\w+)=(?:"([^"]*)"|([^\s,]*))')


class Busy(Unavailable):
    """The request may work later. `wait_s` is how long the registry asked to be left alone."""

    def __init__(self, message: str, wait_s: float = 0) -> None:
        super().__init__(message)
        self.wait_s = wait_s


class _Token(Struct):
    token: str = ""
    access_token: str = ""


class _Problem(Struct):
    message: str = ""


class _Problems(Struct):
    errors: list[_Problem] = []


def _is_local(url: URL) -> bool:
    return is_loopback(url.host or "")


def may_be_plain(url: URL, config: RegistryConfig) -> bool:
    return _is_local(url) or not {url.host, f"{url.host}:{url.port}"}.isdisjoint(config.insecure)


class Endpoint:
    def __init__(
        self, session: ClientSession, base: URL, repository: str, credentials: Credentials | None
    ) -> None:
        self.base = base
        self._session = session
        self._repository = repository
        self._credentials = credentials
        self._login: dict[str, str] = {}

    async def get(
        self, path: str, headers: Mapping[str, str], method: str = "GET"
    ) -> ClientResponse:
        """A successful response, which the caller releases."""
        url = self.base / "v2" / self._repository / path
        response = await self._follow(url, headers, self._login, method)
        # Tokens expire, so any request may be challenged. Only the registry itself may do so.
        if response.status == 401 and _origin(response.url) == _origin(url):
            response.release()
            self._login = await self._answer(response.headers.getall("WWW-Authenticate", []))
            response = await self._follow(url, headers, self._login, method)
        return await self._checked(response)

    async def _follow(
        self, url: URL, headers: Mapping[str, str], login: Mapping[str, str], method: str = "GET"
    ) -> ClientResponse:
        home = _origin(url)
        for _ in range(_MAX_REDIRECTS):
            sent = {**headers, **(login if _origin(url) == home else {})}
            response = await self._session.request(
                method, url, headers=sent, allow_redirects=False, proxy=_proxy_for(url)
            )
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return response
            response.release()
            url = self._vetted(response.headers["Location"], url)
        raise InvalidRequest(f"{self.base.authority} redirects without end")

    def _vetted(self, address: str, start: URL) -> URL:
        """Where the registry sends us. It may not give up TLS, or point into this machine."""
        with suppress(ValueError):
            # A signed URL must go out exactly as it came.
            url = start.join(URL(address, encoded=True))
            secure = url.scheme == "https" or url.scheme == self.base.scheme
            if secure and url.host and url.port and _is_local(self.base) >= _is_local(url):
                return url.with_user(None)
        raise InvalidRequest(
            f"{self.base.authority} points to {address.partition('?')[0][:200]!r}, "
            "which is not a safe address"
        )

    async def _answer(self, challenges: list[str]) -> dict[str, str]:
        credentials = self._credentials or Credentials()
        pair = base64.b64encode(f"{credentials.username}:{credentials.password}".encode())
        basic = {"Authorization": f"Basic {pair.decode()}"} if credentials.password else {}
        bearer = next((text for text in challenges if text.lower().startswith("bearer")), None)
        if bearer is None:
            return basic
        asked = {key.lower(): quoted or bare for key, quoted, bare in _PARAMETER.findall(bearer)}
        realm = self._vetted(asked.get("realm", ""), self.base)
        query = {"scope": f"repository:{self._repository}:pull"}
        query |= {"service": asked["service"]} if "service" in asked else {}
        if refresh_token := credentials.identity_token:
            query |= {"grant_type": "refresh_token", "refresh_token": refresh_token}
            form = query | {"client_id": "dsec"}
            response = await self._session.post(
                realm, data=form, allow_redirects=False, proxy=_proxy_for(realm)
            )
        else:
            response = await self._follow(realm.update_query(query), {}, basic)
        body = await read_document(await self._checked(response))
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            answer = msgspec.json.decode(body, type=_Token)
            if (token := answer.token or answer.access_token) and token.isprintable():
                return {"Authorization": f"Bearer {token}"}
        raise PermissionDenied(f"{realm.authority} gave no token for {self._repository}")

    async def _checked(self, response: ClientResponse) -> ClientResponse:
        if response.status in (200, 206):
            return response
        said = f"{response.url.authority} answered {response.status}"
        # Only a registry's own form of error is repeated: another server's page may be private.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, LimitExceeded):
            problems = msgspec.json.decode(await read_document(response), type=_Problems).errors
            said += "".join(f" ({problem.message[:200]!r})" for problem in problems[:1])
        raise self._error(response, said)

    def _error(self, response: ClientResponse, said: str) -> DSecError:
        if response.status in (408, 429) or response.status >= 500:
            return Busy(said, _retry_after_s(response.headers.get("Retry-After", "")))
        if response.status in (401, 403):
            advice = "your login does not allow it" if self._credentials else "it needs a login"
            return PermissionDenied(f"{said}: there is no such image, or {advice} (docker login)")
        if response.status == 404:
            return NotFound(f"{said}: there is no such image or tag")
        return InvalidRequest(said)


async def read_document(response: ClientResponse) -> bytes:
    body = bytearray()
    async with response:
        async for piece in response.content.iter_any():
            body += piece
            if len(body) > MAX_DOCUMENT_BYTES:
                limit = format_size(MAX_DOCUMENT_BYTES)
                raise LimitExceeded(f"{response.url.authority} sent a document of over {limit}")
    return bytes(body)


def _proxy_for(url: URL) -> str | None:
    """Not aiohttp's `trust_env`, which would also lend the daemon's ~/.netrc to every user."""
    return None if _is_local(url) or proxy_bypass(url.authority) else getproxies().get(url.scheme)


def _origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.host, url.port


def _retry_after_s(header: str) -> float:
    if header.isdecimal():
        return float(header)
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0
