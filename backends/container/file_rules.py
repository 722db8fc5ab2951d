"""Works out the mounts that protect and hide paths in a live sandbox.

Root inside can't mount, so a read-only mount over a path binds it. Every folder and symlink on the
way there is pinned, or the path could be moved away with its parent and made anew.
"""

import errno
import posixpath
import stat
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from dsec.backends.agent.channel import AgentLost
from dsec.backends.agent.messages import FileStatus
from dsec.backends.agent.protocol import Agent
from dsec.backends.agent.visit import VisitFailed
from dsec.backends.container.kernel_folders import INERT, PINS_FOLDER
from dsec.backends.interface import PLATFORM_FOLDER, Moment
from dsec.errors import Conflict, InvalidRequest, LimitExceeded
from dsec.plan import Mount, Plan

_MAX_SYMLINKS = 40
# Each is two mounts.
_MAX_PINS = 2048
# A plan that fails before it has said this has changed nothing.
CHECKED = "\0"
_SLOT = 0
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")


class Cover(NamedTuple):
    """One mount, on a path with no symlink in it."""

    path: str
    hides: bool
    is_folder: bool


class Way(NamedTuple):
    """Where a path leads."""

    end: str
    is_folder: bool
    # The folders and symlinks that it passes, each symlink with its target.
    pins: dict[str, str]


class Covers(Struct, frozen=True):
    """What a sandbox's file rules come to. It is saved on the node."""

    # Each before those that lie in it.
    mounts: tuple[Cover, ...] = ()
    # By the path of each rule. They are pinned, so they hold for as long as the rule does.
    ways: dict[str, Way] = {}

    @property
    def pins(self) -> dict[str, str]:
        """What is hidden can't be reached, and so needs none."""
        every = {pin: link for way in self.ways.values() for pin, link in way.pins.items()}
        return {pin: link for pin, link in every.items() if not self.hides(pin)}

    def paths(self, hides: bool) -> list[str]:
        return [mount.path for mount in self.mounts if mount.hides == hides]

    def hides(self, path: str) -> bool:
        return any(mount.hides and _holds(mount.path, path) for mount in self.mounts)


async def find_covers(
    agent: Agent, protect: Sequence[str], hide: Sequence[str], old: Covers
) -> Covers:
    """The paths are absolute."""
    ways: dict[str, Way] = {}
    found = set()
    for hides, paths in ((False, protect), (True, hide)):
        for path in paths:
            try:
                way = ways[path] = old.ways.get(path) or await _follow(agent, path, old)
            except InvalidRequest as error:
                verb = "hide" if hides else "protect"
                hint = "; a rule is one path, with no wildcards" * bool(set(path) & set("*?,"))
                raise InvalidRequest(f"can't {verb} {path!r}: {error}{hint}") from None
            found.add(Cover(way.end, hides, way.is_folder))
    mounts: list[Cover] = []
    for cover in sorted(found, key=lambda cover: (cover.path, not cover.hides)):
        if not any(_holds(m.path, cover.path) and m.hides >= cover.hides for m in mounts):
            mounts.append(cover)
    if len((covers := Covers(tuple(mounts), ways)).pins) > _MAX_PINS:
        raise LimitExceeded(f"the paths to protect and hide lie in over {_MAX_PINS:,} folders")
    return covers


async def _follow(agent: Agent, path: str, old: Covers) -> Way:
    here, names, pins, links, is_folder = "/", path.split("/"), {}, 0, True
    while names:
        if (name := names.pop(0)) in ("", "."):
            continue
        if old.hides(here):
            raise InvalidRequest(f"{here} is hidden; take that rule away first")
        if here != "/":
            pins[here] = ""
        entry = posixpath.normpath(posixpath.join(here, name))
        if any(_holds(folder, entry) for folder in _KERNEL_FOLDERS):
            raise InvalidRequest(f"{', '.join(_KERNEL_FOLDERS)} are the kernel's")
        status = await _status(agent, posixpath.join(here, name))
        if not stat.S_ISLNK(status.mode):
            here, is_folder = entry, stat.S_ISDIR(status.mode)
        elif (links := links + 1) > _MAX_SYMLINKS:
            raise InvalidRequest("its symlinks go round in a circle")
        else:
            pins[entry] = target = status.link_target.decode(errors="surrogateescape")
            here, names = "/" if target.startswith("/") else here, target.split("/") + names
    if _holds(here, PLATFORM_FOLDER):
        raise InvalidRequest(f"{PLATFORM_FOLDER} must stay as it is; name the folders one by one")
    return Way(here, is_folder, pins)


async def _status(agent: Agent, path: str) -> FileStatus:
    if not path.isprintable():
        raise InvalidRequest("a name on the way has a control character, or is not UTF-8")
    try:
        return await agent.stat(path, follow=False)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG):
            raise InvalidRequest(f"{path}: {error.strerror}") from None
        raise


def change(plan: Plan, old: Covers, new: Covers, moment: Moment, readable: bool) -> None:
    tops = changed(old, new)
    check(plan, old, new, tops, moment)
    plan.say(CHECKED)
    lift(plan, old, tops)
    lay(plan, new, tops, readable)


def explained(error: VisitFailed, has_run: bool) -> Exception:
    if error.said.startswith(CHECKED):
        return AgentLost(f"can't {error.filename}: {error.strerror}")
    said = error.said.encode("unicode_escape").decode()
    cause = {
        errno.EBUSY: f"{said}, and would get past them; end it first",
        errno.EMLINK: f"{said} has a hard link elsewhere; remove that, or give it the same rule",
        errno.ENAMETOOLONG: "folders there nest too deeply to be checked",
        errno.ETIME: "the sandbox's processes did not come to rest; try again",
    }.get(error.errno or 0)
    if error.errno in (errno.ESTALE, errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
        cause = "a path changed meanwhile; try again"
    if cause is None:
        return OSError(error.errno, error.strerror, error.filename)
    return (Conflict if has_run else InvalidRequest)(f"the file rules can't be set: {cause}")


def changed(old: Covers, new: Covers) -> list[str]:
    """The outermost paths below which the mounts differ. All the mounts there are made anew."""
    every = sorted({mount.path for mount in (*old.mounts, *new.mounts)})
    differing = {mount.path for mount in set(old.mounts) ^ set(new.mounts)}
    return [top for top in _outermost(every) if any(_holds(top, path) for path in differing)]


def lift(plan: Plan, covers: Covers, tops: list[str]) -> None:
    for mount in reversed(_below(covers, tops)):
        plan.unmount(mount.path)
    plan.unmount(PINS_FOLDER)


def lay(plan: Plan, covers: Covers, tops: list[str], readable: bool) -> None:
    """With `readable`, what hides a file is empty but opens, so that AppArmor gets to refuse it."""
    if not covers.mounts:
        return
    plan.mount("tmpfs", PINS_FOLDER, INERT, "mode=0")
    for number, (path, target) in enumerate(covers.pins.items()):
        plan.pin(path, target, f"{PINS_FOLDER}/{number}")
    # Empty, since tools that walk a tree, as pytest does, give up at a folder that is closed.
    plan.make_folder(f"{PINS_FOLDER}/folder", 0o555)
    plan.make_file(f"{PINS_FOLDER}/file", b"", 0o444)
    for mount in _below(covers, tops):
        if not mount.hides:
            plan.clone_tree(_SLOT, mount.path, Mount.RECURSIVE | Mount.READ_ONLY)
        elif mount.is_folder:
            plan.clone_tree(_SLOT, f"{PINS_FOLDER}/folder", Mount.READ_ONLY)
        else:
            # No one can open a device on a mount that has none.
            empty = f"{PINS_FOLDER}/file" if readable else "/dev/null"
            plan.clone_tree(_SLOT, empty, Mount.READ_ONLY | INERT)
        plan.attach(_SLOT, mount.path)
    plan.mount("none", PINS_FOLDER, Mount.REMOUNT | Mount.READ_ONLY | INERT)


def check(plan: Plan, old: Covers, new: Covers, tops: list[str], moment: Moment) -> None:
    """Steps that change nothing, and fail if the new rules would not hold."""
    for path, target in new.pins.items():
        if not old.hides(path):
            plan.pin(path, target, "")
    added = set(new.mounts) - set(old.mounts)
    for mount in (mount for mount in added if not old.hides(mount.path)):
        if mount.is_folder:
            plan.pin(mount.path, "", "")
        else:
            plan.check_is_file(mount.path)
    if moment == "later" and (ruled := [top for top in tops if _below(new, [top])]):
        plan.check_unused(ruled)
    # A write through a layer's other link would go to a copy, so at first that is harmless.
    for hides in (True,) if moment == "start" else (True, False):
        if own := _outermost(mount.path for mount in added if mount.hides == hides):
            every = _outermost(mount.path for mount in new.mounts if mount.hides >= hides)
            others = [path for path in every if not any(_holds(path, each) for each in own)]
            plan.check_links(own, others)


def _below(covers: Covers, tops: list[str]) -> list[Cover]:
    return [mount for mount in covers.mounts if any(_holds(top, mount.path) for top in tops)]


def _outermost(paths: Iterable[str]) -> list[str]:
    every = set(paths)
    return sorted(path for path in every if not any(_holds(p, path) for p in every - {path}))


def _holds(folder: str, path: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
