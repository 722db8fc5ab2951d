"""The calls that move files. The agent follows every path, inside the sandbox."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from dsec import calls
from dsec.backends.agent.messages import FileStatus
from dsec.dsecslurmd.desk.setting import Setting
from dsec.errors import InvalidRequest

_KINDS: dict[int, Literal["file", "folder", "symlink"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "symlink",
}


async def write_entry(setting: Setting, entry: calls.Entry) -> None:
    agent, owner = setting.sandbox.agent, setting.defaults.login.user.owner
    with _at(setting, entry.path) as path:
        if entry.kind == "file":
            await agent.write_file(path, entry.data, 0o644, owner, entry.offset)
        elif entry.kind == "other":
            raise InvalidRequest(f"{path}: only files, folders and links can be written")
        else:
            target = os.fsdecode(entry.data)
            target = setting.path(target) if entry.kind == "hardlink" else target
            await agent.make_entry(path, entry.kind, target, owner)
        uid, gid = (
            n if n is None or n < setting.sandbox.id_count else None for n in (entry.uid, entry.gid)
        )
        is_link = entry.kind == "symlink"
        mode, capabilities = (None, b"") if is_link else (entry.mode, entry.capabilities)
        if (mode, entry.mtime_ns, uid, gid) != (None,) * 4 or capabilities:
            await agent.set_attributes(
                path, not is_link, mode, entry.mtime_ns, (uid, gid), capabilities
            )


async def read_file(setting: Setting, call: calls.ReadFile) -> calls.Entry:
    with _at(setting, call.path) as path:
        status, data = await setting.sandbox.agent.read_file(path, call.offset)
    return _entry(call.path, status, data, call.offset)


async def stat_entry(setting: Setting, call: calls.Stat) -> calls.Entry:
    with _at(setting, call.path) as path:
        status = await setting.sandbox.agent.stat(path, call.follow)
    return _entry(call.path, status, status.link_target)


async def list_folder(setting: Setting, call: calls.ListFolder) -> calls.Listing:
    with _at(setting, call.path) as path:
        page, position = await setting.sandbox.agent.list_folder(path, call.position)
    entries = [_entry(os.fsencode(name), status, status.link_target) for name, status in page]
    return calls.Listing(entries=entries, position=position)


@contextmanager
def _at(setting: Setting, name: bytes) -> Iterator[str]:
    """The absolute path, which errors inside the block are made to name."""
    path = setting.path(os.fsdecode(name))
    try:
        yield path
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            setting.check_disk()
        raise OSError(error.errno, error.strerror, path) from None


def _entry(path: bytes, status: FileStatus, data: bytes, offset: int = 0) -> calls.Entry:
    return calls.Entry(
        path=path,
        kind=_KINDS.get(stat.S_IFMT(status.mode), "other"),
        data=data,
        offset=offset,
        mode=stat.S_IMODE(status.mode),
        mtime_ns=status.mtime_ns,
        uid=status.uid,
        gid=status.gid,
        size_bytes=status.size_bytes,
    )
