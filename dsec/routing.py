"""The way to a node through an ingress. The controller signs it, so an ingress keeps no state."""

import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from functools import lru_cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from dsec.errors import Unauthenticated

PREFIX = "/v1/via"
_SIGNATURE_BYTES = 64


def route_key(secret: bytes) -> str:
    """It checks routes, and can't make one."""
    return _signer(secret).public_key().public_bytes_raw().hex()


@lru_cache(maxsize=4096)
def path_to(secret: bytes, node_url: str) -> str:
    signed = _signer(secret).sign(node_url.encode()) + node_url.encode()
    return f"{PREFIX}/{urlsafe_b64encode(signed).decode().rstrip('=')}"


@lru_cache(maxsize=4096)
def node_url_of(key: str, route: str) -> str:
    try:
        signed = urlsafe_b64decode(f"{route}==")
        signature, url = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(key)).verify(signature, url)
    except (InvalidSignature, ValueError):
        raise Unauthenticated("this is no way to a node of this cluster") from None
    return url.decode()


def _signer(secret: bytes) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(hmac.digest(secret, b"routes", "sha256"))
