"""Enrols and revokes the nodes and ingresses of other hosts, and briefs those nodes."""

import asyncio
import logging
import socket
import ssl
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace
from sqlalchemy import Connection

from dsec import api
from dsec.briefing import settings_for_nodes
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.db.tables import enrolments
from dsec.dsecctld.idempotency import Receipt, no_receipt
from dsec.dsecctld.identity import Caller, Identity
from dsec.dsecctld.watchdog import give_up_on
from dsec.errors import Conflict, InvalidRequest, LimitExceeded, NotFound, PermissionDenied
from dsec.files import replace_file
from dsec.host_credentials import HostCredentials, address_of
from dsec.store.credentials import keys_in, usual_keys
from dsec.store.ownership import owner_name
from dsec.tls import CONTROLLER_NAME, KeyPair, needs_tls, server_context

if TYPE_CHECKING:
    from dsec.certificates import Authority

MAX_ENROLMENTS = 10_000

log = logging.getLogger(__name__)


def controller_tls(ctl: Controller) -> ssl.SSLContext | None:
    """None where no caller comes by TLS. It leaves the CA's certificate in the home."""
    settings = ctl.config.controller
    if not needs_tls(settings.listen, on_loopback=settings.tls_on_loopback):
        return None
    from dsec.certificates import new_key

    authority, (key, public_key) = _authority(ctl), new_key()
    hosts = [CONTROLLER_NAME, socket.gethostname(), "localhost", "127.0.0.1", "::1"]
    hosts += [settings.listen.rpartition(":")[0].strip("[]")]
    hosts += [address_of(url)[0] for url in settings.urls]
    certificate = authority.certify(public_key, "controller", filter(str.isascii, hosts))
    ctl.ca = authority.certificate
    if not (ctl.home.ca.exists() and ctl.home.ca.read_text() == ctl.ca):
        replace_file(str(ctl.home.ca), ctl.ca.encode())
        ctl.home.ca.chmod(0o644)
    return server_context(KeyPair(certificate, key), authority.certificate)


async def enrol(
    ctl: Controller, caller: Caller | None, request: api.Enrolment, receipt: Receipt
) -> api.Enrolled:
    name, is_ingress = request.name, request.kind == "ingress"
    _vet(ctl, request)
    from dsec.routing import route_key

    authority = _authority(ctl)
    reply = api.Enrolled(
        certificate=authority.certify(request.public_key, f"{request.kind} {name}", request.hosts),
        ca=authority.certificate,
        urls=list(ctl.config.controller.urls or [ctl.tcp_url]),
        route_key=route_key(ctl.secret) if is_ingress else "",
    )
    identity = Identity(name, request.kind, KeyPair(reply.certificate, "").fingerprint, time.time())

    def write(connection: Connection) -> None:
        connection.execute(enrolments.delete().where(enrolments.c.name == name))
        connection.execute(enrolments.insert(), identity._asdict())
        Changes(receipts=receipt(reply)).write(connection)

    async with ctl.tokens.enrolling:
        ctl.journal.check_writable()
        before = _by_name(ctl).get(name)
        if before and not request.replace:
            raise Conflict(f"{name} is enrolled already; --replace revokes what it has")
        if not before and name in ctl.peers and ctl.peers[name].outbox:
            raise Conflict(f"{name} is a node on the controller's host; choose another name")
        if not before and len(ctl.tokens.enrolled) >= MAX_ENROLMENTS:
            raise LimitExceeded(f"{MAX_ENROLMENTS:,} are enrolled, the limit; revoke some")
        await ctl.database.write(write)
        await _shut_out(ctl, [before] if before else [])
        ctl.tokens.enrolled[identity.fingerprint] = identity
    log.info("%s enrolled %s %s", _who(caller), identity.kind, name)
    return reply


async def enrol_node(ctl: Controller, name: str) -> HostCredentials:
    """For a node that the controller starts by itself. It replaces any of that name."""
    from dsec.certificates import new_key

    key, public_key = new_key()
    request = api.Enrolment(name=name, public_key=public_key, replace=True)
    return HostCredentials.of(request, await enrol(ctl, None, request, no_receipt), key)


async def revoke_enrolments(
    ctl: Controller, caller: Caller | None, request: api.Revocation, receipt: Receipt
) -> api.Nothing:
    def write(connection: Connection) -> None:
        for chunk in chunks(request.names):
            connection.execute(enrolments.delete().where(enrolments.c.name.in_(chunk)))
        Changes(receipts=receipt(api.Nothing())).write(connection)

    async with ctl.tokens.enrolling:
        ctl.journal.check_writable()
        known = _by_name(ctl)
        if unknown := set(request.names) - known.keys():
            raise NotFound(
                f"{min(unknown)!r} is not enrolled; `dsec enrolled` lists those that are"
            )
        await ctl.database.write(write)
        await _shut_out(ctl, [known[name] for name in set(request.names)])
    log.info("%s revoked %s", _who(caller), ", ".join(request.names))
    return api.Nothing()


async def list_enrolments(
    ctl: Controller, caller: Caller, _: api.Nothing
) -> list[api.EnrolmentInfo]:
    return [
        api.EnrolmentInfo(
            name=identity.name,
            kind=identity.kind,
            fingerprint=identity.fingerprint,
            enrolled_at=datetime.fromtimestamp(identity.enrolled_at, UTC),
        )
        for identity in sorted(ctl.tokens.enrolled.values())
    ]


async def brief(ctl: Controller, caller: Caller, _: api.Nothing) -> api.Briefing:
    if caller.identity is None:
        raise PermissionDenied("only an enrolled node is briefed")
    store, keys = ctl.config.store, None
    if not store.is_s3:
        store = replace(store, location=ctl.store.location)
    elif store.credentials_file:
        path = ctl.home.path / Path(store.credentials_file).expanduser()  # noqa: ASYNC240
        store, keys = replace(store, credentials_file=""), await asyncio.to_thread(keys_in, path)
    elif not store.instance_credentials:
        keys = await asyncio.to_thread(usual_keys)
    peer = ctl.peers.get(caller.identity.name)
    is_linked = peer and peer.outbox and peer.caught_up.is_set()
    return api.Briefing(
        settings=settings_for_nodes(replace(ctl.config, store=store)),
        urls=list(ctl.config.controller.urls),
        store_owner=owner_name(ctl.home),
        store_keys=(keys.key_id, keys.secret, keys.token or "") if keys else None,
        linked_pid=peer.hello.pid if is_linked and peer and peer.hello else None,
    )


def _vet(ctl: Controller, request: api.Enrolment) -> None:
    if not ctl.tcp_url.startswith("https:"):
        raise InvalidRequest(
            'other hosts can\'t reach this controller; set `listen = "0.0.0.0:6817"` under'
            " [controller] in its dsec.toml, and restart it. To stay on loopback, `listen` there"
            " and set `tls_on_loopback = true`"
        )
    if (request.kind == "ingress") != bool(request.hosts):
        raise InvalidRequest("an ingress needs the hosts by which it is reached, and a node none")
    if any(text.endswith("\n") for text in (request.name, *request.hosts)):
        raise InvalidRequest("a name has no line break")
    if CONTROLLER_NAME in (host.lower().rstrip(".") for host in request.hosts):
        raise InvalidRequest(f"{CONTROLLER_NAME} is the controller's own name")


async def _shut_out(ctl: Controller, identities: list[Identity]) -> None:
    async with ctl.ending:
        for identity in identities:
            del ctl.tokens.enrolled[identity.fingerprint]
            if identity.kind == "node" and identity.name in ctl.peers:
                give_up_on(ctl, identity.name)


def _by_name(ctl: Controller) -> dict[str, Identity]:
    return {identity.name: identity for identity in ctl.tokens.enrolled.values()}


def _who(caller: Caller | None) -> str:
    return caller.principal.user if caller else "the controller"


def _authority(ctl: Controller) -> "Authority":
    from dsec.certificates import Authority

    return Authority(ctl.cluster_id, ctl.secret)
