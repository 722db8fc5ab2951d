"""What a node remembers between its daemons."""

import secrets
from pathlib import Path

import msgspec

from dsec.files import replace_file

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Identity(msgspec.Struct, kw_only=True):
    boot_id: str
    incarnation: str
    cluster_id: str = ""
    epoch: int = 0
    ticket_key: bytes = b""
    # The tokens whose tickets no longer hold.
    revoked: frozenset[str] = frozenset()


def load_identity(path: Path) -> Identity:
    """Sandboxes' records are never synced, so after a reboot the node is a new incarnation."""
    boot_id = _BOOT_ID.read_text().strip()
    try:
        identity = msgspec.json.decode(path.read_bytes(), type=Identity)
        if identity.boot_id == boot_id:
            return identity
    except (FileNotFoundError, msgspec.DecodeError):
        pass
    identity = Identity(boot_id=boot_id, incarnation=secrets.token_hex(8))
    save_identity(path, identity)
    return identity


def save_identity(path: Path, identity: Identity) -> None:
    replace_file(str(path), msgspec.json.encode(identity))
