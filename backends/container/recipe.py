"""Writes the plan that turns a clone of the launcher into a sandbox.

Paths start at the sandbox's folder, so most of a plan is the same for every task of a job.
"""

import os
import resource
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dsec.backends.container import host_sockets, kernel_folders, syscalls
from dsec.backends.container.idmaps import Ids, bind_groups
from dsec.backends.interface import (
    CALL_FOLDER,
    PLATFORM_FOLDER,
    Outfit,
    OutputFiles,
    Surroundings,
    User,
)
from dsec.errors import InvalidRequest, LimitExceeded, Unsupported
from dsec.fsmount.host_image import View
from dsec.fsmount.overlay import mount_root
from dsec.fsmount.skeleton import HOSTNAME, SYSTEM_FOLDERS, network_files
from dsec.fsmount.stacker import Root
from dsec.plan import ABSENT, NO_SLOT, Mount, Namespace, Owner, Plan
from dsec.qos.classes import FIRST_CLASS_SLOT
from dsec.qos.limits import SLOTS_USED
from dsec.spec import Account, Bind
from dsec.units import MIB

# The launcher's own mounts, from a sandbox's folder.
MOUNTS = "../../mounts"
_ROOT = f"{MOUNTS}/root"
# Between the steps that mount and those that seal.
OWN_PROCESS = f"{_ROOT}/proc/1"

_STDOUT, _STDERR, _SCRATCH, _USERNS, _BIND_USERNS, _HOST_PROC, _FIRST_BIND = range(
    SLOTS_USED, SLOTS_USED + 7
)
# Beside the task's own writes, the platform's folder holds its script and its row.
_PLATFORM_FILES_BYTES = 64 * MIB
_RESERVED_TARGETS = ("/", "/dev", "/proc", "/run", "/sys", PLATFORM_FOLDER)
_RESOLVER = "resolv.conf"
_DATA_ONLY = Mount.NO_SUID | Mount.NO_DEVICES


@dataclass(frozen=True)
class Site:
    """What is the same for every sandbox of a node."""

    ids: Ids
    # The cluster's own files, which no sandbox sees.
    home: Path


def owner_inside(surroundings: Surroundings) -> Owner:
    if surroundings.stack:
        return 0, 0
    account = _account(surroundings)
    return account.uid, account.gid


def _groups_inside(site: Site, seen: Surroundings) -> tuple[int, ...] | None:
    """None leaves the groups as they are."""
    if not (seen.stack and site.ids.has_range):
        return None
    if seen.binds and site.ids.privileged:
        return tuple(bind_groups(_account(seen)).values())
    return ()


def sink_slots(files: OutputFiles) -> tuple[int, int]:
    stdout = _STDOUT if files.stdout else NO_SLOT
    return stdout, stdout if files.stderr == files.stdout else _STDERR if files.stderr else NO_SLOT


def open_output_files(plan: Plan, site: Site, seen: Surroundings, files: OutputFiles) -> None:
    paths = dict(zip(sink_slots(files), (files.stdout, files.stderr), strict=True))
    for slot, path in paths.items():
        if path:
            if PurePosixPath(os.path.normpath(path)).is_relative_to(site.home):
                raise InvalidRequest(f"the output file {path} is among the cluster's own files")
            _act_as_submitter(plan, site, seen)
            plan.umask(0o022)
            plan.open_output(slot, path, truncate=not files.append)
            plan.umask(0)
            plan.act_as(0, 0)


class Isolation(NamedTuple):
    # The host's root is still the clone's after these, so other steps may come between.
    mounting: bytes
    sealing: bytes


@lru_cache(maxsize=64)
def isolation_steps(
    site: Site,
    seen: Surroundings,
    view: View | Root | None,
    outfit: Outfit,
    memory_bytes: int,
    runs_idle: bool,
) -> Isolation:
    """From a clone that sees all that the launcher does, to an agent."""
    plan = Plan()
    own_network = seen.network == "none"
    namespaces = Namespace.MOUNT | Namespace.IPC | Namespace.UTS
    plan.unshare(namespaces | Namespace.NETWORK if own_network else namespaces)
    # Nothing that the host mounts later may show up inside, where it would be writable.
    plan.mount("none", "/", Mount.RECURSIVE | Mount.PRIVATE)
    binds = _checked(seen.binds)
    # A host job can write where it starts, even if that is the root folder.
    writes_root = not view and any(b.source == b.target == "/" and not b.read_only for b in binds)
    binds = [bind for bind in binds if not (writes_root and bind.target == "/")]

    if view:
        owner = (site.ids.first, site.ids.first)
        mount_root(plan, view.subtrees, _ROOT, owner, site.ids.privileged)
        plan.hostname(HOSTNAME)
        maps = (site.ids.sealed_map, site.ids.sealed_map)
    else:
        account = _account(seen)
        owner = (account.uid, account.gid) if site.ids.privileged else (0, 0)
        _mount_host_root(plan, owner, writes_root)
        maps = site.ids.host_job_maps(account)
    if outfit.devices:
        kernel_folders.mount_own_dev(plan, MOUNTS, _ROOT, _SCRATCH, outfit.devices)
    kernel_folders.mount_kernel_folders(plan, MOUNTS, _ROOT, memory_bytes, outfit)
    size_bytes = memory_bytes + _PLATFORM_FILES_BYTES
    mode = 1777 if outfit.for_calls else 755
    options = f"mode={mode},uid={owner[0]},gid={owner[1]},size={size_bytes}"
    # No symlink of an image may be followed while the host's root is still this one.
    platform_folder = view.platform_folder if isinstance(view, Root) else PLATFORM_FOLDER
    plan.mount("tmpfs", _ROOT + platform_folder, _DATA_ONLY, options)
    if own_network:
        _bring_up_loopback(plan, site.ids if view else None)
    if own_network and outfit.for_calls:
        # A closed connection would keep its port from the next call.
        plan.write(f"{_ROOT}/proc/sys/net/ipv4/tcp_max_tw_buckets", "0")
    plan.new_userns(_USERNS, f"{_ROOT}/proc", *maps)
    kernel_folders.mask_proc(plan, MOUNTS, _ROOT, _SCRATCH, site.ids.privileged and not owner[0])
    plan.open(_HOST_PROC, "/proc", os.O_PATH)

    mounting, plan = bytes(plan), Plan()
    _clone_binds(plan, site, seen, binds)
    on_host = not isinstance(view, Root) or view.on_host
    has_hosts_etc = not view or any(t.folder == "etc" and not t.writable for t in view.subtrees)
    if has_hosts_etc and own_network:
        plan.make_file(_RESOLVER, network_files(own_network)[_RESOLVER], 0o644)
        plan.clone_tree(_SCRATCH, _RESOLVER, Mount.READ_ONLY)
    plan.pivot(_ROOT)
    plan.umask(0o022)
    if has_hosts_etc and own_network:
        plan.attach(_SCRATCH, f"/etc/{_RESOLVER}", harmless=ABSENT)
    elif on_host and not (has_hosts_etc or own_network):
        for name, data in network_files(own_network).items():
            plan.remove_tree(f"/etc/{name}")
            plan.make_file(f"/etc/{name}", data, 0o644, owner)
    if outfit.for_calls:
        plan.make_folders(CALL_FOLDER)
        plan.mount("tmpfs", CALL_FOLDER, _DATA_ONLY, options)
    _attach_binds(plan, binds, owner)
    for tree in view.subtrees if view and outfit.for_calls else ():
        if tree.writable:
            flags = Mount.REMOUNT | Mount.BIND | Mount.READ_ONLY | _DATA_ONLY
            plan.mount("none", f"/{tree.folder}", flags)
    _hide_from(plan, site, binds, whole_host=not view, on_host=on_host)
    if not view:
        plan.mount("tmpfs", "/run", Mount.REMOUNT | Mount.BIND | Mount.READ_ONLY | _DATA_ONLY)
    if binds or not view or not own_network:
        allowed = [bind.target for bind in binds if Path(bind.source).is_socket()]
        host_sockets.block_sockets(plan, _SCRATCH, allowed)
    _drop_privileges(plan, site, seen, runs_idle)
    return Isolation(mounting, bytes(plan))


def _account(seen: Surroundings) -> Account:
    if seen.account is None:
        raise Unsupported("the submitter has no Unix account, so the job can't touch the host")
    return seen.account


def _act_as_submitter(plan: Plan, site: Site, seen: Surroundings) -> None:
    account = _account(seen)
    if site.ids.privileged:
        plan.act_as(account.uid, account.gid, account.groups)
    elif account.uid != os.geteuid():
        raise Unsupported(f"this node runs without root, so it can't act as user {account.uid}")


def _checked(binds: tuple[Bind, ...]) -> list[Bind]:
    """In an order in which none covers another."""
    if len(binds) > FIRST_CLASS_SLOT - _FIRST_BIND:
        raise LimitExceeded(f"a job may have at most {FIRST_CLASS_SLOT - _FIRST_BIND} binds")
    return sorted(binds, key=lambda bind: len(PurePosixPath(bind.target).parts))


def _mount_host_root(plan: Plan, owner: Owner, writable: bool) -> None:
    access = Mount.NONE if writable else Mount.READ_ONLY
    plan.clone_tree(_SCRATCH, "/", Mount.RECURSIVE | _DATA_ONLY | access)
    plan.attach(_SCRATCH, _ROOT)
    plan.make_folder("tmp", 0o1777, owner)
    plan.mount("tmp", f"{_ROOT}/tmp", Mount.BIND)
    plan.mount("tmpfs", f"{_ROOT}/run", _DATA_ONLY, f"mode=755,uid={owner[0]},gid={owner[1]}")
    plan.make_folder(_ROOT + PLATFORM_FOLDER)
    resolver = Path("/etc/resolv.conf").resolve()
    if resolver.is_relative_to("/run") and resolver.is_file():
        plan.make_folders(f"{_ROOT}{resolver.parent}")
        plan.make_file(f"{_ROOT}{resolver}", resolver.read_bytes(), 0o644)


def _bring_up_loopback(plan: Plan, ids: Ids | None) -> None:
    plan.loopback_up()
    if ids:
        # Root inside has no capability over its network, and needs none to serve or to ping.
        settings = f"{_ROOT}/proc/sys/net/ipv4"
        plan.write(f"{settings}/ip_unprivileged_port_start", "0")
        plan.write(f"{settings}/ping_group_range", f"{ids.first} {ids.first + ids.count - 1}")


def _clone_binds(plan: Plan, site: Site, seen: Surroundings, binds: list[Bind]) -> None:
    if not binds:
        return
    # Without root, and in a host job, the sandbox's user already is the submitter.
    userns = _BIND_USERNS if seen.stack and site.ids.privileged else NO_SLOT
    if userns != NO_SLOT:
        plan.new_userns(userns, f"{_ROOT}/proc", *site.ids.bind_maps(_account(seen)))
    _act_as_submitter(plan, site, seen)
    for slot, bind in enumerate(binds, _FIRST_BIND):
        if os.path.normpath(bind.target) in _RESERVED_TARGETS:
            raise InvalidRequest(f"a bind or a submit folder can't cover {bind.target}")
        if PurePosixPath(os.path.normpath(bind.source)).is_relative_to(site.home):
            raise InvalidRequest(f"{bind.source} is among the cluster's own files")
        access = Mount.READ_ONLY if bind.read_only else Mount.NONE
        # Unmapped, a read-only bind shows only what everyone may read, which is still safe.
        plan.clone_tree(
            slot, bind.source, Mount.RECURSIVE | _DATA_ONLY | access, userns, bind.read_only
        )
    plan.act_as(0, 0)
    plan.close(_BIND_USERNS)


def _attach_binds(plan: Plan, binds: list[Bind], owner: Owner) -> None:
    if binds:
        # A target may lie in an earlier bind, where the launcher's rights must not make it.
        plan.act_as(*owner)
        for slot, bind in enumerate(binds, _FIRST_BIND):
            plan.attach(slot, bind.target, make_target=True)
        plan.act_as(0, 0)


def _hide_from(plan: Plan, site: Site, binds: list[Bind], whole_host: bool, on_host: bool) -> None:
    """Cover the cluster's home and the host's sockets, wherever they show."""
    shown = ["/"] if whole_host else [f"/{name}" for name in SYSTEM_FOLDERS if on_host]
    windows = {path: path for path in shown} | {bind.target: bind.source for bind in binds}

    def places(path: PurePosixPath) -> set[str]:
        return {
            str(target / path.relative_to(source))
            for target, source in windows.items()
            if PurePosixPath(source) in path.parents
        }

    for place in places(PurePosixPath(site.home)):
        plan.mount("tmpfs", place, Mount.READ_ONLY | _DATA_ONLY, "mode=755", harmless=ABSENT)
    named = {bind.source for bind in binds}
    for path in host_sockets.sockets_to_cover() if binds or whole_host else ():
        for place in () if path in named else places(PurePosixPath(path)):
            plan.mount("/dev/null", place, Mount.BIND, harmless=ABSENT)


def _drop_privileges(plan: Plan, site: Site, seen: Surroundings, runs_idle: bool) -> None:
    plan.lower_rlimit(resource.RLIMIT_CORE, 0)
    if not seen.stack:
        # The submitter's groups can't be named inside, but they are kept from here on.
        _act_as_submitter(plan, site, seen)
        plan.act_as(0, 0)
    uid, gid = owner_inside(seen)
    plan.enter_userns(_USERNS)
    plan.write("sys/user/max_user_namespaces", "0", slot=_HOST_PROC)
    plan.close(_HOST_PROC)
    plan.become(uid, gid, _groups_inside(site, seen))
    plan.seccomp(syscalls.sandbox_filter(runs_idle))
    plan.capabilities(syscalls.AGENT_CAPABILITIES, 0 if uid else syscalls.ROOT_CAPABILITIES)


@lru_cache(maxsize=256)
def command_steps(user: User, workdir: str, for_calls: bool) -> bytes:
    """From a fork of the agent that has joined its cgroups, to a command."""
    plan = Plan()
    plan.unshare(Namespace.CGROUP)
    if for_calls:
        plan.seccomp(syscalls.call_filter())
    plan.become(user.uid, user.gid, user.groups)
    plan.capabilities(0 if user.uid else syscalls.ROOT_CAPABILITIES)
    plan.chdir(workdir)
    return bytes(plan)
