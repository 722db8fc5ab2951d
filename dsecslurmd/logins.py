"""Finds a user in a sandbox's own /etc/passwd and /etc/group."""

from msgspec import Struct

from dsec.backends.interface import Sandbox, User
from dsec.errors import InvalidRequest, Unsupported

# More than this would let an image make every command slow to start.
_MAX_GROUPS = 256


class Login(Struct, frozen=True):
    user: User
    # HOME, USER and LOGNAME.
    variables: dict[str, str] = {}


async def find_login(sandbox: Sandbox, wanted: str) -> Login:
    """`wanted` is NAME or UID, with :GROUP if wanted. A number needs no entry."""
    if wanted in ("root", "0") and sandbox.user.uid == 0:
        return Login(sandbox.user, {"HOME": "/root", "USER": "root", "LOGNAME": "root"})
    name, _, group = wanted.partition(":")
    users, groups = await _table(sandbox, "/etc/passwd", 7), await _table(sandbox, "/etc/group", 4)
    entry = next((user for user in users if name in (user[0], user[2])), None)
    uid = _number(entry[2] if entry else name, f"the sandbox has no user {name!r}")
    group = next(
        (row[2] for row in groups if row[0] == group), group or (entry[3] if entry else "0")
    )
    gid = _number(group, f"the sandbox has no group {group!r}")
    variables = (
        {"HOME": entry[5], "USER": entry[0], "LOGNAME": entry[0]} if entry else {"HOME": "/"}
    )
    if (uid, gid) == sandbox.user.owner:
        return Login(sandbox.user, variables)
    if max(uid, gid) >= sandbox.id_count:
        why = {0: "a host job has only its submitter", 1: "its node has no range in /etc/subuid"}
        cause = why.get(sandbox.id_count, f"its ids end at {sandbox.id_count - 1}")
        raise Unsupported(f"nothing can run as {wanted!r} in this sandbox: {cause}")
    member_of = [row[2] for row in groups if entry and entry[0] in row[3].split(",")]
    others = [int(text) for text in member_of if _is_id(text) and int(text) < sandbox.id_count]
    return Login(User(uid, gid, tuple(others[:_MAX_GROUPS])), variables)


async def _table(sandbox: Sandbox, path: str, width: int) -> list[list[str]]:
    try:
        _, data = await sandbox.agent.read_file(path)
    except OSError:
        return []  # An image need not have one, and a command may have removed it.
    lines = data.decode(errors="replace").replace("\0", "").split("\n")
    return [row for line in lines if len(row := line.split(":")) == width]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 10


def _number(text: str, complaint: str) -> int:
    if not _is_id(text):
        raise InvalidRequest(complaint)
    return int(text)
