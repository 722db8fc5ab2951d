"""TLS for every link that leaves a host: who trusts whom, and by what.

Clients trust the controller and an ingress by the cluster's CA and the host's name. Nodes trust
the controller by the CA and `CONTROLLER_NAME`, and the controller knows each by its certificate's
fingerprint. A ticket's URL ends in that fingerprint, so a client trusts one node and no other.
"""

import hashlib
import os
import ssl
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from dsec.errors import InvalidRequest

# Only a controller's certificate has this name, so a node can dial it by any address.
CONTROLLER_NAME = "controller.dsec.internal"
# Every enrolled node's has this one, for callers that can't check a fingerprint.
NODE_NAME = "node.invalid"


class KeyPair(NamedTuple):
    """Both in PEM."""

    certificate: str
    key: str

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(ssl.PEM_cert_to_DER_cert(self.certificate))


def fingerprint_of(certificate: bytes) -> str:
    return hashlib.sha256(certificate).hexdigest()


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def needs_tls(listen: str, *, on_loopback: bool) -> bool:
    return bool(listen) and (on_loopback or not is_loopback(listen.rpartition(":")[0]))


def server_context(own: KeyPair, ca: str = "") -> ssl.SSLContext:
    """With `ca`, a caller may show a certificate of its own."""
    context = _context(ssl.PROTOCOL_TLS_SERVER, own)
    context.num_tickets = 0  # No client here resumes a session.
    if ca:
        context.load_verify_locations(cadata=ca)
        context.verify_mode = ssl.CERT_OPTIONAL
    return context


def enrolled_context(own: KeyPair, ca: str) -> ssl.SSLContext:
    """For a node or an ingress that dials the controller, as `CONTROLLER_NAME`."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT, own)
    context.load_verify_locations(cadata=ca)
    return context


@lru_cache(maxsize=16)
def client_context(ca: str) -> ssl.SSLContext:
    """From a certificate or its file. With neither, the system's authorities are trusted."""
    is_text = "-----BEGIN" in ca
    try:
        if not ca:
            return ssl.create_default_context()
        text = ca if is_text else Path(ca).expanduser().read_text("utf-8-sig")
        return ssl.create_default_context(cadata=text or "none")
    except (ssl.SSLError, UnicodeError, TypeError):
        where = "it" if is_text else ca
        raise InvalidRequest(f"DSEC_CA: {where} holds no certificate in PEM") from None
    except OSError as error:
        raise InvalidRequest(f"DSEC_CA: {ca}: {error.strerror}") from None


@lru_cache(maxsize=4096)
def pinned_context(fingerprint: str) -> ssl.SSLContext:
    """A handshake succeeds only with the holder of that one certificate."""

    def check(certificate: bytes | None) -> None:
        if fingerprint_of(certificate or b"") != fingerprint:
            raise ssl.SSLCertVerificationError(1, "it is not the node that the ticket names")

    class PinnedSocket(ssl.SSLSocket):
        def do_handshake(self, block: bool = False) -> None:
            super().do_handshake(block)
            check(self.getpeercert(binary_form=True))

    class PinnedObject(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            check(self.getpeercert(binary_form=True))

    context = _context(ssl.PROTOCOL_TLS_CLIENT, None)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.sslsocket_class, context.sslobject_class = PinnedSocket, PinnedObject
    return context


def _context(protocol: int, own: KeyPair | None) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if own:
        # `ssl` reads keys only from files, and this one is on no disk.
        with open(os.memfd_create("key"), "w") as file:
            print(own.certificate, own.key, sep="\n", file=file, flush=True)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
