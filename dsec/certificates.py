"""Makes keys and certificates. `cryptography` is slow to load, so import this where it is used."""

import hmac
from collections.abc import Iterable
from datetime import UTC, datetime
from ipaddress import ip_address

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from dsec.errors import InvalidRequest
from dsec.tls import NODE_NAME, KeyPair

# A certificate holds until it is revoked. No host with a wrong clock is locked out, and no
# cluster stops on a date. The second is RFC 5280's way to say so.
_SINCE, _UNTIL = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_MAX_COMMON_NAME = 64


class Authority:
    """The cluster's CA. It derives from the secret in the database, so a standby has it too."""

    def __init__(self, cluster_id: str, secret: bytes) -> None:
        number = int.from_bytes(hmac.digest(secret, b"authority", "sha512"))
        curve = ec.SECP256R1()
        self._key = ec.derive_private_key(number % (curve.group_order - 1) + 1, curve)
        self._name = _name(f"DSec cluster {cluster_id}")
        draft = (
            _draft(self._name, self._name, self._key.public_key(), serial=1)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage(signs_certificates=True), critical=True)
        )
        self.certificate = _signed(draft, self._key)

    def certify(self, public_key: str, holder: str, hosts: Iterable[str] = ()) -> str:
        """It is good for a server only under the names in `hosts`, or with none, as a node."""
        try:
            key = pem.load_pem_public_key(public_key.encode())
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1"):
            raise InvalidRequest("the public key must be a P-256 key in PEM")
        purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        names = [_host(host) for host in dict.fromkeys(hosts)] or [_host(NODE_NAME)]
        draft = (
            _draft(_name(holder), self._name, key, x509.random_serial_number())
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(issuer, critical=False)
        )
        return _signed(draft, self._key)


def new_key() -> tuple[str, str]:
    """The private and the public key."""
    key = ec.generate_private_key(ec.SECP256R1())
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    return _private_text(key), public.decode()


def self_signed(holder: str) -> KeyPair:
    key, name = ec.generate_private_key(ec.SECP256R1()), _name(holder)
    draft = _draft(name, name, key.public_key(), x509.random_serial_number())
    return KeyPair(_signed(draft, key), _private_text(key))


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, serial: int
) -> x509.CertificateBuilder:
    draft = x509.CertificateBuilder(issuer, subject, key, serial, _SINCE, _UNTIL)
    return draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


def _signed(draft: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> str:
    # Deterministic, so that the CA's certificate is the same file after every start.
    signed = draft.sign(key, hashes.SHA256(), ecdsa_deterministic=True)
    return signed.public_bytes(pem.Encoding.PEM).decode()


def _private_text(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()).decode()


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text[:_MAX_COMMON_NAME])])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
