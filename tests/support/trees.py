"""Makes trees, and lists trees and real folders in one form, so that they can be compared."""

import hashlib
import os
import stat

import pytest

from dsec.fsmount.trees.model import File, Folder, Metadata, Special, Symlink, Whiteout, walk

needs_mounts = pytest.mark.skipif(os.geteuid() != 0, reason="mounting EROFS takes CAP_SYS_ADMIN")


def file(data=b"", **metadata):
    return File(Metadata(**{"mode": 0o644} | metadata), len(data), lambda: [data])


def link(target):
    return Symlink(Metadata(0o777), target.encode())


def folder(children=(), *, opaque=False, redirect=None, **metadata):
    """A child may be given as its bytes, or as the dict of its own children."""
    made = {}
    for name, child in dict(children).items():
        child = file(child) if isinstance(child, bytes) else child
        made[os.fsencode(name)] = folder(child) if isinstance(child, dict) else child
    return Folder(Metadata(**metadata), made, opaque=opaque, redirect=redirect)


def contents(tree):
    """Each path that is not a folder, with its bytes, a symlink's target, or None."""
    found = {}
    for path, entry in walk(tree):
        name = os.fsdecode(b"/".join(path))
        if isinstance(entry, File):
            found[name] = b"".join(entry.read())
        elif not isinstance(entry, Folder):
            found[name] = entry.target.decode() if isinstance(entry, Symlink) else None
    return found


def list_tree(tree):
    """Each path with its type, content and metadata, and the first name of its hard links."""
    listing, first_names = {}, {}
    for names, entry in walk(tree):
        path = b"/".join(names)
        match entry:
            case Whiteout():
                listing[path] = "whiteout"
                continue
            case File():
                what = (stat.S_IFREG, hashlib.sha256(b"".join(entry.read())).hexdigest())
            case Symlink():
                what = (stat.S_IFLNK, entry.target)
            case Special():
                what = (entry.kind, entry.device)
            case Folder():
                what = (stat.S_IFDIR, None)
        *numbers, xattrs = entry.metadata
        first = path if isinstance(entry, Folder) else first_names.setdefault(entry, path)
        listing[path] = (*what, *numbers, dict(xattrs), first)
    return listing


def list_folder(path):
    return list_tree(scan(path))


def scan(path, linked=None):
    """The tree of a real folder, which may be the writable layer of an overlay."""
    path, linked = os.fsencode(path), {} if linked is None else linked
    status = os.lstat(path)
    names = os.listxattr(path, follow_symlinks=False)
    every = {os.fsencode(n): os.getxattr(path, n, follow_symlinks=False) for n in names}
    xattrs = {name: value for name, value in every.items() if b".overlay." not in name}
    mode = stat.S_IMODE(status.st_mode)
    metadata = Metadata(mode, status.st_uid, status.st_gid, status.st_mtime_ns, xattrs)
    match stat.S_IFMT(status.st_mode):
        case stat.S_IFDIR:
            return Folder(
                metadata,
                {name: scan(path + b"/" + name, linked) for name in os.listdir(path)},
                opaque=b"trusted.overlay.opaque" in every,
                redirect=every.get(b"trusted.overlay.redirect"),
            )
        case stat.S_IFCHR if status.st_rdev == 0:
            return Whiteout()
        case stat.S_IFREG:
            with open(path, "rb") as source:
                data = source.read()
            entry = File(metadata, len(data), lambda: [data])
        case stat.S_IFLNK:
            entry = Symlink(metadata, os.readlink(path))
        case kind:
            entry = Special(metadata, kind, status.st_rdev)
    return linked.setdefault((status.st_dev, status.st_ino), entry)
