"""Which of the host's ids a node's sandboxes get."""

import os
import pwd
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dsec.errors import Unsupported
from dsec.plan import Owner
from dsec.spec import Account

ID_COUNT = 65536
# Inside a sealed sandbox, the submitter's other groups stand here, for the sake of its binds.
_FIRST_BIND_GROUP = 64000
# A map may have 340 lines and must fit in a page.
_MAX_BIND_GROUPS = 128


@dataclass(frozen=True)
class Ids:
    privileged: bool
    # The launcher's id for root in a sealed sandbox, and how many ids follow it.
    first: int
    count: int
    # Without root: the starts of this user's ranges in /etc/subuid and /etc/subgid.
    subordinate: Owner | None = None

    @classmethod
    def find(cls, first_id: int) -> "Ids":
        if os.geteuid() == 0:
            return cls(True, first_id, ID_COUNT)
        uids, gids = _subordinate_start("/etc/subuid"), _subordinate_start("/etc/subgid")
        if uids and gids and shutil.which("newuidmap") and shutil.which("newgidmap"):
            return cls(False, 0, ID_COUNT, (uids, gids))
        return cls(False, 0, 1)

    @property
    def has_range(self) -> bool:
        return self.count > 1

    @property
    def sealed_map(self) -> str:
        if self.subordinate:
            # One line of a map can't span two of the launcher's.
            return f"0 0 1\n1 1 {self.count - 1}"
        return f"0 {self.first} {self.count}"

    def host_job_maps(self, account: Account) -> tuple[str, str]:
        if not self.privileged:
            return f"{account.uid} 0 1", f"{account.gid} 0 1"
        if account.uid == 0:
            # Root's rights over a file hold only if the file's ids are mapped.
            return _own_identity("uid_map"), _own_identity("gid_map")
        return f"{account.uid} {account.uid} 1", f"{account.gid} {account.gid} 1"

    def bind_maps(self, account: Account) -> tuple[str, str]:
        """Maps for an idmapped mount on which root inside is the submitter."""
        if account.uid == 0:
            return self.sealed_map, self.sealed_map
        groups = {account.gid: 0, **bind_groups(account)}
        gid_map = "\n".join(f"{gid} {self.first + inside} 1" for gid, inside in groups.items())
        return f"{account.uid} {self.first} 1", gid_map

    def map_launcher(self, pid: int) -> None:
        """Make this user root of the launcher's namespace, with their subordinate ids after it."""
        uid, gid = os.geteuid(), os.getegid()
        if self.subordinate is None:
            maps = {"setgroups": "deny", "uid_map": f"0 {uid} 1", "gid_map": f"0 {gid} 1"}
            try:
                for name, text in maps.items():
                    Path(f"/proc/{pid}/{name}").write_text(text)
            except OSError as error:
                raise Unsupported(f"can't map ids in a user namespace: {error.strerror}") from None
            return
        tools = ("newuidmap", "newgidmap")
        for tool, own, start in zip(tools, (uid, gid), self.subordinate, strict=True):
            command = [tool, *map(str, (pid, 0, own, 1, 1, start, ID_COUNT))]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                raise Unsupported(f"can't map ids in a user namespace: {done.stderr.strip()}")


def bind_groups(account: Account) -> dict[int, int]:
    """The submitter's other groups, each with its id inside."""
    others = sorted(set(account.groups) - {account.gid})[:_MAX_BIND_GROUPS] if account.uid else []
    return {gid: _FIRST_BIND_GROUP + index for index, gid in enumerate(others)}


def _own_identity(name: str) -> str:
    ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
    return "\n".join(f"{first} {first} {count}" for first, _, count in ranges)


def _subordinate_start(path: str) -> int | None:
    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    with suppress(OSError):
        for line in Path(path).read_text().splitlines():
            match line.strip().split(":"):
                case [name, start, count] if name in names and (start + count).isdecimal():
                    if int(count) >= ID_COUNT:
                        return int(start)
    return None
