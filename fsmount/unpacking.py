"""Plans that write a tree into a new folder, for OverlayFS to use as a layer.

Each step names one entry of a folder that the plans have made, so none follows a symlink.
"""

import os
import stat
from collections.abc import Iterator

from dsec.errors import Unsupported
from dsec.fsmount.owners import Owners
from dsec.fsmount.trees.model import Entry, File, Folder, Metadata, Special, Symlink, Whiteout
from dsec.plan import Plan
from dsec.units import MIB

_FILE = 0
# A plan may have 16M, and one step adds at most 1M.
_PLAN_BYTES = 4 * MIB
_STEP_BYTES = 1024


def set_metadata(plan: Plan, path: str, metadata: Metadata, is_symlink: bool = False) -> None:
    """In this order, since a change of owner clears setuid bits and capabilities."""
    plan.set_owner(path, (metadata.uid, metadata.gid))
    if not is_symlink:
        for name, value in metadata.xattrs.items():
            plan.set_xattr(path, os.fsdecode(name), value, if_able=True)
        plan.chmod(path, metadata.mode)
    plan.set_time(path, metadata.mtime_ns)


def unpacking_plans(tree: Folder, target: str, owners: Owners) -> Iterator[Plan]:
    """They must run in order. Making each reads the tree, and so may block."""
    unpacker = _Unpacker(f"{target}.links", owners)
    unpacker.plan.make_folder(unpacker.links, 0o700)
    yield from unpacker.write(target, tree)
    unpacker.plan.remove_tree(unpacker.links)
    yield unpacker.plan


class _Unpacker:
    def __init__(self, links: str, owners: Owners) -> None:
        self.plan = Plan()
        # Holds a short name for each file with several, whose own paths may be too long to use.
        self.links = links
        self._owners = owners
        self._size_bytes = 0
        self._entered: list[str] = []
        self._linked: dict[Entry, str | None] = {}

    def write(self, target: str, tree: Folder) -> Iterator[Plan]:
        self._find_links(tree, set())
        yield from self._folder(target, tree)

    def _find_links(self, folder: Folder, seen: set[Entry]) -> None:
        for entry in folder.children.values():
            if isinstance(entry, Folder):
                self._find_links(entry, seen)
            elif entry in seen and not self._is_whiteout(entry):
                self._linked[entry] = None
            seen.add(entry)

    def _is_whiteout(self, entry: Entry) -> bool:
        """Only root can make a device, which no sandbox could open. It still hides what's below."""
        is_device = isinstance(entry, Special) and entry.kind in (stat.S_IFCHR, stat.S_IFBLK)
        return isinstance(entry, Whiteout) or (is_device and not self._owners.privileged)

    def _count(self, size_bytes: int) -> Iterator[Plan]:
        self._size_bytes += size_bytes
        if self._size_bytes > _PLAN_BYTES:
            yield self.plan
            self.plan, self._size_bytes = Plan(), 0
            for name in self._entered:
                self.plan.chdir(name)

    def _folder(self, name: str, folder: Folder) -> Iterator[Plan]:
        if folder.redirect:
            raise Unsupported("it renames a folder, which an unpacked layer can't")
        self.plan.make_folder(name, 0o700)
        self.plan.chdir(name)
        self._entered.append(name)
        if folder.opaque:
            self.plan.set_xattr(".", f"{self._owners.markers}opaque", "y")
        if any(map(self._is_whiteout, folder.children.values())):
            # Without this, OverlayFS lists the whiteouts of a folder that only one layer has.
            self.plan.set_xattr(".", f"{self._owners.markers}origin", "")
        for child, entry in sorted(folder.children.items()):
            yield from self._entry(os.fsdecode(child), entry)
        # Last, since a default ACL would be inherited, and each entry changes the time.
        yield from self._finish(".", folder)
        self.plan.chdir("..")
        self._entered.pop()

    def _entry(self, name: str, entry: Entry) -> Iterator[Plan]:
        yield from self._count(_STEP_BYTES + 16 * len(name))
        if isinstance(entry, Folder):
            yield from self._folder(name, entry)
        elif isinstance(entry, Whiteout) or self._is_whiteout(entry):
            self.plan.make_node(name, stat.S_IFCHR)
        elif original := self._linked.get(entry):
            self.plan.link(name, original)
        else:
            if isinstance(entry, File):
                yield from self._file(name, entry)
            elif isinstance(entry, Symlink):
                self.plan.make_symlink(name, os.fsdecode(entry.target))
                self._size_bytes += len(entry.target)
            else:
                self.plan.make_node(name, entry.kind, entry.device)
            yield from self._finish(name, entry)
            if entry in self._linked:
                self._linked[entry] = original = f"{self.links}/{id(entry)}"
                self.plan.link(original, name)

    def _file(self, name: str, file: File) -> Iterator[Plan]:
        pieces = iter(file.read())
        self.plan.make_file(name, first := next(pieces, b""), 0o600)
        yield from self._count(len(first))
        for piece in pieces:
            self.plan.open(_FILE, name, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
            self.plan.append(_FILE, piece)
            yield from self._count(len(piece))

    def _finish(self, name: str, entry: Folder | File | Symlink | Special) -> Iterator[Plan]:
        metadata = self._owners.outside(entry.metadata)
        if isinstance(entry, Special):
            metadata = metadata._replace(xattrs={})
        set_metadata(self.plan, name, metadata, isinstance(entry, Symlink))
        yield from self._count(sum(_STEP_BYTES + len(value) for value in metadata.xattrs.values()))
