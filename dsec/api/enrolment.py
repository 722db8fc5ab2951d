"""Enrolling and revoking the nodes and ingresses that run on other hosts."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta

from dsec.api.base import Nothing, Report, Route
from dsec.spec import Record

HostKind = Literal["node", "ingress"]
# It names a folder too.
EnrolledName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=128)]
HostName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9:][A-Za-z0-9._:-]*$", max_length=253)]


class Enrolment(Record, frozen=True, kw_only=True):
    name: EnrolledName
    kind: HostKind = "node"
    # P-256, in PEM. The private key is never sent.
    public_key: Annotated[str, Meta(max_length=1024)]
    # Of an ingress: the names and addresses by which clients reach it.
    hosts: Annotated[tuple[HostName, ...], Meta(max_length=64)] = ()
    # Revoke the one that has this name. Otherwise that is a conflict.
    replace: bool = False


class Enrolled(Report, frozen=True, kw_only=True):
    certificate: str
    ca: str
    # Of the controller and its standbys.
    urls: list[str]
    # Of an ingress: checks the routes in tickets, in hex.
    route_key: str


class EnrolmentInfo(Report, frozen=True, kw_only=True):
    name: str
    kind: HostKind
    # The SHA-256 of its certificate.
    fingerprint: str
    enrolled_at: datetime


class Revocation(Record, frozen=True, kw_only=True):
    names: tuple[str, ...]


class Briefing(Report, frozen=True, kw_only=True):
    """What a node needs of the controller's host."""

    # Those that bear on nodes and are not at their defaults, by section.
    settings: dict[str, Any]
    # Of the controller and its standbys, which may be more than when the node was enrolled.
    urls: list[str]
    # The cluster's name among the store's owners.
    store_owner: str
    # For S3: the key's id, its secret, and a session's token or "".
    store_keys: tuple[str, str, str] | None
    # Of the daemon that is linked as this node.
    linked_pid: int | None


ENROL = Route("POST", "/v1/enrolments", Enrolment, Enrolled)
ENROLMENTS = Route("GET", "/v1/enrolments", Nothing, list[EnrolmentInfo])
REVOKE_ENROLMENTS = Route("POST", "/v1/enrolments/revoke", Revocation, Nothing)
# For an enrolled node alone.
BRIEFING = Route("GET", "/v1/briefing", Nothing, Briefing)
