"""Plans: lists of system calls that Python writes and the launcher or the agent runs.

A plan stops at the first step that fails, and reports its errno with the step's purpose. Steps
hand descriptors to later ones in numbered slots. `plan.c` is the other side.
"""

import errno
import struct
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from enum import IntEnum, IntFlag, auto

from dsec.frames import pack, string_list

NO_SLOT = -1
SLOT_COUNT = 256
# The errors of a path that is not there, or that the plan can't reach.
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EACCES)

Owner = tuple[int, int]
_UNCHANGED: Owner = (-1, -1)
# What the files of `Plan.gauge` held once nothing could change them, by file name.
Readings = Mapping[str, bytes]
NO_READINGS: Readings = {}


class Mount(IntFlag):
    """The flags of mount(2). The first four are also mount attributes."""

    NONE = 0
    READ_ONLY = 1
    NO_SUID = 2
    NO_DEVICES = 4
    NO_EXEC = 8
    REMOUNT = 1 << 5
    BIND = 1 << 12
    MOVE = 1 << 13
    RECURSIVE = 1 << 14
    PRIVATE = 1 << 18
    SLAVE = 1 << 19


class Namespace(IntFlag):
    MOUNT = 0x20000
    CGROUP = 0x2000000
    UTS = 0x4000000
    IPC = 0x8000000
    USER = 0x10000000
    NETWORK = 0x40000000


class _Op(IntEnum):
    CLOSE = 0
    OPEN = auto()
    OPEN_OUTPUT = auto()
    WRITE = auto()
    MAKE_FILE = auto()
    MAKE_FOLDER = auto()
    MAKE_FOLDERS = auto()
    MAKE_SYMLINK = auto()
    MAKE_DEVICE = auto()
    SET_XATTR = auto()
    CHMOD = auto()
    CHDIR = auto()
    REMOVE_TREE = auto()
    REMOVE_CGROUP = auto()
    UNSHARE = auto()
    HOSTNAME = auto()
    LOOPBACK = auto()
    RLIMIT = auto()
    AFFINITY = auto()
    UMASK = auto()
    MOUNT = auto()
    CLONE_TREE = auto()
    ATTACH = auto()
    UNMOUNT = auto()
    PIVOT = auto()
    NEW_USERNS = auto()
    ENTER_USERNS = auto()
    ACT_AS = auto()
    BECOME = auto()
    CAPABILITIES = auto()
    SECCOMP = auto()
    LANDLOCK_NEW = auto()
    LANDLOCK_ALLOW = auto()
    LANDLOCK_ENFORCE = auto()
    MAKE_NODE = auto()
    LINK = auto()
    SET_TIME = auto()
    SET_OWNER = auto()
    MOUNT_IMAGE = auto()
    AWAIT_TEXT = auto()
    FINALLY = auto()
    COPY_OUT = auto()
    POLICY = auto()
    NEW_COOKIE = auto()
    HASTEN_ENDS = auto()
    ENTER_MOUNTS = auto()
    PIN = auto()
    MEASURE = auto()
    CHECK_UNUSED = auto()
    CHECK_LINKS = auto()
    SAY = auto()
    OFFER = auto()
    LOAD_MODULE = auto()
    SWITCH_ROOT = auto()
    ENTER_FOLDER = auto()
    NETLINK = auto()
    SET_CLOCK = auto()
    RESEED = auto()
    SAY_FILE = auto()
    MOUNT_DEVICE = auto()
    SYNC = auto()
    COPY_MEMORY = auto()
    ENTER_NEW_FOLDER = auto()
    GAUGE = auto()


_NUMBERS = struct.Struct("<5q")


class Plan:
    __slots__ = ("_steps",)

    def __init__(self) -> None:
        self._steps: list[bytes] = []

    def __bytes__(self) -> bytes:
        return b"".join(self._steps)

    def extend(self, steps: bytes) -> None:
        self._steps.append(steps)

    def _add(
        self,
        op: _Op,
        purpose: str,
        a: int = 0,
        b: int = 0,
        c: int = 0,
        *,
        path: str = "",
        other: str = "",
        text: str | bytes = b"",
        harmless: Sequence[int] = (),
    ) -> None:
        mask = sum(1 << number for number in harmless) if harmless else 0
        self._steps.append(_NUMBERS.pack(op, mask, a, b, c) + pack(path, other, text, purpose))

    def close(self, slot: int) -> None:
        self._add(_Op.CLOSE, "close a descriptor", slot)

    def open(self, slot: int, path: str, flags: int) -> None:
        self._add(_Op.OPEN, f"open {path}", slot, flags, path=path)

    def open_output(self, slot: int, path: str, truncate: bool) -> None:
        """Open a regular file to append to, making its folders and following no symlink."""
        self._add(_Op.OPEN_OUTPUT, f"open the output file {path}", slot, truncate, path=path)

    def write(
        self, path: str, text: str, slot: int = NO_SLOT, harmless: Sequence[int] = ()
    ) -> None:
        """Write to a file that exists. With `slot`, `path` starts there, or is empty."""
        purpose = f"write {text} to {path or 'a cgroup'}"
        self._add(_Op.WRITE, purpose, slot, path=path, text=text, harmless=harmless)

    def gauge(self, path: str) -> None:
        """Open a file, if there is one, whose start the agent reports with its script's end."""
        self._add(_Op.GAUGE, f"open {path}", path=path, harmless=ABSENT)

    def make_file(self, path: str, data: bytes, mode: int, owner: Owner = _UNCHANGED) -> None:
        self._add(_Op.MAKE_FILE, f"make {path}", mode, *owner, path=path, text=data)

    def make_folder(self, path: str, mode: int = 0o755, owner: Owner = _UNCHANGED) -> None:
        self._add(_Op.MAKE_FOLDER, f"make {path}", mode, *owner, path=path)

    def make_folders(self, path: str, owner: Owner = _UNCHANGED) -> None:
        self._add(_Op.MAKE_FOLDERS, f"make the folder {path}", 0, *owner, path=path)

    def make_symlink(self, path: str, target: str, owner: Owner = _UNCHANGED) -> None:
        self._add(_Op.MAKE_SYMLINK, f"make {path}", 0, *owner, path=path, other=target)

    def make_device(self, path: str, number: int) -> None:
        self._add(_Op.MAKE_DEVICE, f"make {path}", number, path=path)

    def make_node(self, path: str, mode: int, device: int = 0) -> None:
        """`mode` holds the type, too."""
        self._add(_Op.MAKE_NODE, f"make {path}", mode, device, path=path)

    def link(self, path: str, original: str) -> None:
        self._add(_Op.LINK, f"make {path}", path=path, other=original)

    def append(self, slot: int, data: bytes) -> None:
        self._add(_Op.WRITE, "write a file", slot, text=data)

    def set_xattr(self, path: str, name: str, value: str | bytes, if_able: bool = False) -> None:
        purpose = f"set {name} on {path}"
        self._add(_Op.SET_XATTR, purpose, if_able, path=path, other=name, text=value)

    def set_owner(self, path: str, owner: Owner) -> None:
        self._add(_Op.SET_OWNER, f"change the owner of {path}", 0, *owner, path=path)

    def set_time(self, path: str, mtime_ns: int) -> None:
        self._add(_Op.SET_TIME, f"set the time of {path}", *divmod(mtime_ns, 10**9), path=path)

    def await_text(self, path: str, text: str, patience_ms: int) -> None:
        """Read the start of a file until it holds `text`, or fail with ETIME."""
        self._add(_Op.AWAIT_TEXT, f"wait for {text} in {path}", patience_ms, path=path, text=text)

    def finally_run(self, last: "Plan") -> None:
        """Run `last` after the rest of this plan, however that ends."""
        self._add(_Op.FINALLY, "clean up", text=bytes(last))

    def copy_out(
        self,
        slot: int,
        upper: str,
        mounts: str,
        folder: str,
        *,
        globs: Sequence[str],
        most_bytes: int,
        most_entries: int,
    ) -> None:
        """Add the writable layer of `folder` to an index in `slot`, and contents in the next.

        Renamed folders are read in the namespace at `mounts`. What `globs` match has no content.
        Past the limits, which span the plan, it fails with EFBIG and EMLINK, and with E2BIG if
        the entries' names and attributes are too long for their number. It changes folder.
        """
        numbers, text = (slot, most_bytes, most_entries), string_list((folder, *globs))
        self._add(_Op.COPY_OUT, "copy the changes", *numbers, path=upper, other=mounts, text=text)

    def chmod(self, path: str, mode: int) -> None:
        self._add(_Op.CHMOD, f"change the mode of {path}", mode, path=path)

    def chdir(self, path: str) -> None:
        self._add(_Op.CHDIR, f"enter the folder {path}", path=path)

    def enter_new_folder(self, path: str) -> None:
        self._add(_Op.ENTER_NEW_FOLDER, f"make {path}", path=path)

    def remove_tree(self, path: str) -> None:
        self._add(_Op.REMOVE_TREE, f"remove {path}", path=path)

    def remove_cgroup(self, path: str, patience_ms: int) -> None:
        self._add(_Op.REMOVE_CGROUP, f"remove the cgroup {path}", patience_ms, path=path)

    def unshare(self, namespaces: Namespace) -> None:
        self._add(_Op.UNSHARE, "make namespaces", namespaces)

    def hostname(self, name: str) -> None:
        self._add(_Op.HOSTNAME, "set the host name", text=name)

    def loopback_up(self) -> None:
        self._add(_Op.LOOPBACK, "bring up the loopback interface")

    def lower_rlimit(self, resource: int, limit: int) -> None:
        self._add(_Op.RLIMIT, "set a resource limit", resource, limit)

    def affinity(self, cpus: Iterable[int]) -> None:
        mask = sum(1 << cpu for cpu in cpus)
        words = mask.to_bytes(8 * (mask.bit_length() // 64 + 1), "little")
        self._add(_Op.AFFINITY, "set the CPU affinity", text=words)

    def policy(self, policy: int) -> None:
        self._add(_Op.POLICY, "set the scheduling policy", policy)

    def new_cookie(self) -> None:
        """Only this process and its descendants may then run on one core at the same time."""
        self._add(_Op.NEW_COOKIE, "make a core-scheduling cookie")

    def hasten_ends(self, members_slot: int, rivals_slot: int) -> None:
        """Have the agent write what it kills to one file, unless the other one reads as 0."""
        self._add(_Op.HASTEN_ENDS, "", members_slot, rivals_slot)

    def umask(self, mask: int) -> None:
        self._add(_Op.UMASK, "set the umask", mask)

    def mount(
        self, kind: str, path: str, flags: Mount, options: str = "", harmless: Sequence[int] = ()
    ) -> None:
        """Mount a filesystem of type `kind`, or with `Mount.BIND` the path `kind`."""
        purpose = f"mount {kind} on {path}"
        self._add(_Op.MOUNT, purpose, flags, path=path, other=kind, text=options, harmless=harmless)

    def mount_image(self, image: str, path: str, by_loop_device: bool) -> None:
        purpose = "mount a layer" + (" on a loop device" if by_loop_device else " from its file")
        self._add(_Op.MOUNT_IMAGE, purpose, by_loop_device, path=path, other=image)

    def clone_tree(
        self,
        slot: int,
        path: str,
        attributes: Mount,
        userns_slot: int = NO_SLOT,
        idmap_if_able: bool = False,
    ) -> None:
        """Copy the mount at `path`, following no symlink, with ids mapped by a user namespace."""
        flags = (Mount.RECURSIVE in attributes) | idmap_if_able << 1
        both = flags << 32 | int(attributes & ~Mount.RECURSIVE)
        purpose = f"bind {path}" + ("" if userns_slot == NO_SLOT else " by an idmapped mount")
        self._add(_Op.CLONE_TREE, purpose, slot, both, userns_slot, path=path)

    def attach(
        self, slot: int, path: str, make_target: bool = False, harmless: Sequence[int] = ()
    ) -> None:
        self._add(_Op.ATTACH, f"mount on {path}", slot, make_target, path=path, harmless=harmless)

    def unmount(self, path: str) -> None:
        self._add(_Op.UNMOUNT, f"unmount {path}", path=path, harmless=(errno.EINVAL, errno.ENOENT))

    def pivot(self, path: str) -> None:
        self._add(_Op.PIVOT, "change the root folder", path=path)

    def new_userns(self, slot: int, proc: str, uid_map: str, gid_map: str) -> None:
        """`proc` is where the /proc of this pid namespace is mounted."""
        purpose = "make a user namespace"
        self._add(_Op.NEW_USERNS, purpose, slot, path=proc, other=uid_map, text=gid_map)

    def enter_userns(self, slot: int) -> None:
        self._add(_Op.ENTER_USERNS, "enter the user namespace", slot)

    def act_as(self, uid: int, gid: int, groups: Sequence[int] | None = None) -> None:
        """Touch files with these ids' rights alone, until `act_as(0, 0)`."""
        self._credentials(_Op.ACT_AS, uid, gid, groups)

    def become(self, uid: int, gid: int, groups: Sequence[int] | None = None) -> None:
        self._credentials(_Op.BECOME, uid, gid, groups)

    def _credentials(self, op: _Op, uid: int, gid: int, groups: Sequence[int] | None) -> None:
        packed = struct.pack(f"<{len(groups)}I", *groups) if groups else b""
        self._add(op, f"take the ids {uid}:{gid}", uid, gid, groups is not None, text=packed)

    def capabilities(self, own: int, bounding: int = -1) -> None:
        """Keep `own`, and let what is executed have no more than `bounding`."""
        self._add(_Op.CAPABILITIES, "drop capabilities", own, bounding)

    def seccomp(self, program: bytes) -> None:
        self._add(_Op.SECCOMP, "load the seccomp filter", text=program)

    def landlock(self, slot: int, access: int, scopes: int, allowed: dict[str, int]) -> None:
        """Deny `access` everywhere but below the `allowed` paths, and confine `scopes`."""
        purpose = "apply Landlock rules"
        self._add(_Op.LANDLOCK_NEW, purpose, slot, access, scopes)
        for path, granted in allowed.items():
            self._add(_Op.LANDLOCK_ALLOW, purpose, slot, granted, path=path)
        self._add(_Op.LANDLOCK_ENFORCE, purpose, slot)

    # The rest are for a visit to a live sandbox.

    def enter_mounts(self) -> None:
        self._add(_Op.ENTER_MOUNTS, "enter the sandbox's mounts", SLOT_COUNT - 1)

    def say(self, text: str) -> None:
        self._add(_Op.SAY, "", text=text)

    def pin(self, path: str, target: str, place: str) -> None:
        """Keep a folder, or a symlink to `target`, from being moved, by mounts at a new `place`.

        It fails with ESTALE if `path` is something else. With no `place`, that is all it does.
        """
        self._add(_Op.PIN, f"pin {path}", path=path, other=place, text=target)

    def check_is_file(self, path: str) -> None:
        """It fails with ESTALE for a folder or a symlink."""
        self._add(_Op.PIN, f"look at {path}", True, path=path)

    def measure(self, slot: int, names: Sequence[str]) -> None:
        """Say how many bytes these trees in a folder take, with the deleted files that are open."""
        self._add(_Op.MEASURE, "measure the sandbox's files", slot, text=string_list(names))

    def check_unused(self, paths: Sequence[str]) -> None:
        """If a process has anything in these trees open, say which, and fail with EBUSY."""
        self._add(_Op.CHECK_UNUSED, "look for open files", text=string_list(paths))

    def check_links(self, paths: Sequence[str], others: Sequence[str]) -> None:
        """If a file in `paths` has a name outside both, say which, and fail with EMLINK."""
        text = string_list((*paths, *others))
        self._add(_Op.CHECK_LINKS, "look for hard links", len(paths), text=text)


class MachinePlan(Plan):
    """With the steps for a virtual machine: two for its monitor, and the rest for its guest."""

    __slots__ = ()

    def offer(self, slot: int, path: str) -> None:
        """Keep a descriptor for the program that is executed, which finds it at `path`."""
        self._add(_Op.OFFER, f"make {path}", slot, path=path)

    def copy_memory(self, path: str, file: str, saves: bool) -> None:
        """Fill a guest's memory, which is at `path`, from a file that exists; or the other way."""
        purpose = f"{'save' if saves else 'load'} the guest's memory"
        self._add(_Op.COPY_MEMORY, purpose, saves, path=path, other=file)

    def load_module(self, path: str) -> None:
        self._add(_Op.LOAD_MODULE, f"load {path}", path=path)

    def switch_root(self, path: str) -> None:
        self._add(_Op.SWITCH_ROOT, "change the root folder", path=path)

    def mount_device(self, device: str, kind: str, path: str, flags: Mount, options: str) -> None:
        text = string_list((kind, options))
        self._add(_Op.MOUNT_DEVICE, f"mount {device}", flags, path=path, other=device, text=text)

    def sync(self) -> None:
        self._add(_Op.SYNC, "write to the disk")

    def enter_folder(self, slot: int) -> None:
        self._add(_Op.ENTER_FOLDER, "enter a folder", slot)

    def netlink(self, requests: bytes) -> None:
        self._add(_Op.NETLINK, "set up the network", text=requests)

    def set_clock(self, now_ns: int) -> None:
        self._add(_Op.SET_CLOCK, "set the clock", *divmod(now_ns, 10**9))

    def reseed(self, slot: int, seed: bytes) -> None:
        """`slot` holds /dev/urandom."""
        self._add(_Op.RESEED, "renew the random state", slot, text=seed)

    def say_file(self, slot: int, path: str = "", offset: int = 0) -> None:
        """Say up to 1 MiB of the file in `slot`, or of the one at `path` from there."""
        self._add(_Op.SAY_FILE, f"read {path or 'a file'}", slot, offset, path=path)


# Runs a plan as the launcher's root, in the mount namespace that sandboxes start from.
RunPlan = Callable[[Plan], Awaitable[None]]
