"""The file from `dsec enrol`: all that a node or an ingress needs to join from another host."""

import os
import socket
import ssl
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from dsec import api
from dsec.errors import InvalidRequest, Unavailable, from_code
from dsec.tls import CONTROLLER_NAME, KeyPair, enrolled_context
from dsec.units import MIB

_TIMEOUT_S = 5


class HostCredentials(Struct, frozen=True, kw_only=True):
    name: api.EnrolledName
    kind: api.HostKind
    urls: list[str]
    ca: str
    certificate: str
    key: str
    route_key: str = ""

    def __repr__(self) -> str:
        return f"<the credentials of {self.kind} {self.name}>"

    @classmethod
    def of(cls, request: api.Enrolment, reply: api.Enrolled, key: str) -> "HostCredentials":
        return cls(name=request.name, kind=request.kind, key=key, **msgspec.structs.asdict(reply))

    @property
    def pair(self) -> KeyPair:
        return KeyPair(self.certificate, self.key)

    def encoded(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def load_credentials(path: Path, kind: api.HostKind) -> HostCredentials:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if os.fstat(file.fileno()).st_mode & 0o007:
                raise InvalidRequest(f"every user may read the key in {path}; chmod 600 it")
            credentials = msgspec.json.decode(file.read(MIB), type=HostCredentials)
        enrolled_context(credentials.pair, credentials.ca)
        if not (credentials.urls and all(address_of(url)[0] for url in credentials.urls)):
            raise ValueError('its "urls" must be like ["https://HOST:PORT"]')
    except (msgspec.DecodeError, ssl.SSLError, ValueError, TypeError) as error:
        raise InvalidRequest(f"{path} is not a file from `dsec enrol`: {error}") from None
    except OSError as error:
        raise InvalidRequest(f"can't read the credentials in {path}: {error.strerror}") from None
    if credentials.kind != kind:
        raise InvalidRequest(
            f"{path} is for the {credentials.kind} {credentials.name}, and for no {kind}"
        )
    return credentials


def address_of(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return (parts.hostname or "") if parts.scheme == "https" else "", parts.port or 443


def ask_for_briefing(credentials: HostCredentials) -> api.Briefing:
    """From the first controller that serves. It blocks."""
    context, causes = enrolled_context(credentials.pair, credentials.ca), []
    for url in credentials.urls:
        try:
            with (
                socket.create_connection(address_of(url), _TIMEOUT_S) as plain,
                closing(HTTPConnection(*address_of(url))) as http,
            ):
                http.sock = context.wrap_socket(plain, server_hostname=CONTROLLER_NAME)
                http.request(api.BRIEFING.method, api.BRIEFING.path)
                response = http.getresponse()
                if response.status == 200:
                    return msgspec.json.decode(response.read(), type=api.Briefing)
                refusal = msgspec.json.decode(response.read(), type=api.ErrorReply)
                raise from_code(refusal.code, refusal.message)
        except ssl.SSLCertVerificationError:
            causes.append(f"{url} (it is not of the cluster that enrolled {credentials.name})")
        except (OSError, HTTPException, msgspec.DecodeError, Unavailable) as error:
            causes.append(f"{url} ({getattr(error, 'strerror', None) or error})")
    raise Unavailable(f"no controller answers at {' or '.join(causes)}")
