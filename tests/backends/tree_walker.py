"""Runs inside a sandbox: changes /work at random for a seed, if given one, and then lists it."""

import contextlib
import hashlib
import os
import random
import shutil
import stat
import sys


def every_path():
    found = []
    for parent, folders, files in os.walk("/work"):
        found += [f"{parent}/{name}" for name in folders + files]
    return sorted(found)


def write(path, mode, data, offset=0):
    if not os.path.lexists(path) or stat.S_ISREG(os.lstat(path).st_mode):
        with open(path, mode) as file:
            file.seek(offset)
            file.write(data)


def replace_by_folder(path):
    shutil.rmtree(path) if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink(path)
    os.mkdir(path)


def change(chance):
    paths = every_path()
    folders = ["/work", *(path for path in paths if stat.S_ISDIR(os.lstat(path).st_mode))]
    old, data = chance.choice(paths or ["/work/a"]), chance.randbytes(chance.choice([0, 9, 5000]))
    names = ["a", "b", "c", ".wh.a", "new\nline", os.fsdecode(b"\xff")]
    new, folder = f"{chance.choice(folders)}/{chance.choice(names)}", chance.choice(folders)
    plain = {"follow_symlinks": False}
    operations = [
        *[lambda: os.mkdir(new), lambda: write(new, "wb", data)] * 4,
        *[lambda: os.rename(old, new), lambda: os.rename(folder, new)] * 2,
        lambda: write(old, "ab", data),
        lambda: write(old, "r+b", data, offset=200_000),
        lambda: os.unlink(old),
        lambda: folder.count("/") > 2 and shutil.rmtree(folder),
        lambda: replace_by_folder(old),
        lambda: os.symlink(chance.choice(["/work/nowhere", "../nowhere"]), new),
        lambda: os.path.isfile(old) and os.link(old, new),
        lambda: os.mkfifo(new),
        lambda: os.chmod(old, chance.randrange(0o10000)),
        lambda: os.chown(old, chance.randrange(3), chance.choice([0, 65535]), **plain),
        lambda: os.utime(old, ns=(0, chance.randrange(-(10**17), 10**18)), **plain),
        lambda: os.setxattr(old, f"user.{chance.randrange(2)}", data[:20], **plain),
    ]
    with contextlib.suppress(OSError):
        chance.choice(operations)()


def describe(path):
    """Without inode numbers, which OverlayFS may give apart for two names of one file."""
    status, content = os.lstat(path), None
    if stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            content = hashlib.md5(file.read()).hexdigest()
    elif stat.S_ISLNK(status.st_mode):
        content = os.readlink(path)
    names = sorted(os.listxattr(path, follow_symlinks=False))
    xattrs = [(name, os.getxattr(path, name, follow_symlinks=False)) for name in names]
    return path, status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns, content, xattrs


if __name__ == "__main__":
    os.makedirs("/work", exist_ok=True)
    for seed in sys.argv[1:]:
        chance = random.Random(seed)
        for _ in range(60):
            change(chance)
    for path in ["/work", *every_path()]:
        print(ascii(describe(path)))
