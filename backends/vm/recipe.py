"""The plans that a guest's agent runs: to become a sandbox, and for each thing done to it."""

import os
import stat
import time
import uuid
from collections.abc import Sequence
from functools import lru_cache

from dsec.backends.agent.messages import Confinement
from dsec.backends.container import kernel_folders, syscalls
from dsec.backends.container.kernel_folders import INERT
from dsec.backends.interface import PLATFORM_FOLDER, User
from dsec.backends.vm import network
from dsec.backends.vm.shape import Shape
from dsec.fsmount.composition import Composition
from dsec.fsmount.overlay import Subtree, mount_root
from dsec.fsmount.owners import Owners
from dsec.fsmount.skeleton import HOSTNAME
from dsec.fsmount.unpacking import set_metadata, unpacking_plans
from dsec.plan import ABSENT, NO_SLOT, MachinePlan, Mount, Namespace, Plan
from dsec.qos.limits import FIRST_SLOT, SLOTS_USED, Limits
from dsec.units import MIB

ID_COUNT = 65536
OWNERS = Owners(privileged=True, first=0, count=ID_COUNT)
CGROUP = FIRST_SLOT + 1
DISK, RANDOM, INDEX, CONTENTS = range(SLOTS_USED, SLOTS_USED + 4)

_ROOT = "/sandbox"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_PLATFORM_FILES_BYTES = 64 * MIB
_FREEZE_PATIENCE_MS = 30_000
_DATA_ONLY = Mount.NO_SUID | Mount.NO_DEVICES
_DEVICES = {"null": 3, "zero": 5, "full": 7, "random": 8, "urandom": 9}
_DAMON = "/sys/module/damon_reclaim/parameters"
# Always on, and with samples so few that an idle guest stays idle. There is no swap.
_RECLAIM = {
    "wmarks_high": 1000,
    "wmarks_mid": 1000,
    "wmarks_low": 0,
    "sample_interval": 500_000,
    "aggr_interval": 2_000_000,
    # With fewer, one page in use keeps tens of megabytes around it.
    "min_nr_regions": 100,
    "max_nr_regions": 200,
    "quota_ms": 50,
    "quota_sz": 256 * MIB,
    "skip_anon": "Y",
}
_REPORTING = {
    # Single free pages go back to the host. By default only runs of 512 do, which are seldom left.
    "/sys/module/page_reporting/parameters/page_reporting_order": 0,
    # Those that a CPU keeps at hand never do, and by default they are up to 1/8 of all.
    "/proc/sys/vm/percpu_pagelist_high_fraction": 512,
}
_CARRIER_PATIENCE_MS = 5000


def microvm_setup(shape: Shape, composition: Composition, reclaim_after_s: float) -> MachinePlan:
    plan = MachinePlan()
    plan.umask(0)
    for name in ("cgroup", "disk", "layers", _ROOT[1:]):
        plan.make_folder(f"/{name}")
    plan.mount("cgroup2", "/cgroup", INERT)
    plan.write("/cgroup/cgroup.subtree_control", "+memory +pids")
    _limits(shape).create(plan)
    plan.write("/proc/self/oom_score_adj", "-1000")
    plan.open(RANDOM, "/dev/urandom", os.O_WRONLY)
    _mount_stack(plan, shape, composition)
    _mount_kernel_folders(plan, shape)
    size_bytes = shape.allowance.memory_bytes + _PLATFORM_FILES_BYTES
    folder = _ROOT + composition.platform_folder
    plan.mount("tmpfs", folder, _DATA_ONLY, f"mode=755,size={size_bytes}")
    plan.hostname(HOSTNAME)
    plan.loopback_up()
    plan.netlink(network.guest_requests())
    plan.write("/proc/sys/net/ipv4/ping_group_range", f"0 {ID_COUNT - 1}")
    # Else a request for more than the whole guest would be refused, and not count as OUT_OF_MEMORY.
    plan.write("/proc/sys/vm/overcommit_memory", "1")
    if reclaim_after_s:
        for path, number in _REPORTING.items():
            plan.write(path, str(number))
        # DAMON's first visit to a page only marks it, and the second drops it if it is unused.
        settings = _RECLAIM | {"min_age": int(reclaim_after_s / 2 * 1e6), "enabled": "Y"}
        for name, value in settings.items():
            plan.write(f"{_DAMON}/{name}", str(value))
    plan.switch_root(_ROOT)
    plan.umask(0o022)
    return plan


def _limits(shape: Shape) -> Limits:
    return Limits(shape.allowance, 2, dict.fromkeys(("memory", "pids"), "/cgroup/commands"))


def _mount_stack(plan: MachinePlan, shape: Shape, composition: Composition) -> None:
    options = "discard,noinit_itable,no_prefetch_block_bitmaps"
    plan.mount_device("/dev/vda", "ext4", "/disk", Mount.NONE, options)
    plan.open(DISK, "/disk", os.O_RDONLY)
    plan.mount("tmpfs", "/layers", Mount.NONE)
    layers = ["/layers/platform"]
    for steps in unpacking_plans(composition.platform, layers[0], OWNERS):
        plan.extend(bytes(steps))
    # Each kind of device is named in the order in which the monitor was given them.
    mapped = (f"/dev/pmem{number}" for number in range(len(shape.drives)))
    disks = (f"/dev/vd{letter}" for letter in "bcdefghijklmnopqrstuvwxyz")
    for number, drive in enumerate(shape.drives):
        plan.make_folder(folder := f"/layers/{number}")
        device, options = (next(mapped), "dax=always") if drive.is_mapped else (next(disks), "")
        plan.mount_device(device, "erofs", folder, Mount.READ_ONLY, options)
        layers.append(folder)
    plan.chdir("/disk")
    set_metadata(top := Plan(), "upper", composition.platform.metadata)
    mount_root(plan, (Subtree("", tuple(layers), True, bytes(top)),), _ROOT, (0, 0), True)


def _mount_kernel_folders(plan: MachinePlan, shape: Shape) -> None:
    dev, proc, sys = (f"{_ROOT}/{name}" for name in ("dev", "proc", "sys"))
    plan.mount("proc", proc, INERT)
    if shape.is_restricted:
        plan.write("/proc/sys/user/max_user_namespaces", "0")
        plan.mount("sysfs", sys, INERT | Mount.READ_ONLY)
        for name in ("sys", "sysrq-trigger", "irq", "bus", "fs"):
            plan.mount(f"{proc}/{name}", f"{proc}/{name}", Mount.BIND)
            plan.mount("none", f"{proc}/{name}", Mount.REMOUNT | Mount.BIND | Mount.READ_ONLY)
        # With no disks, through which the files could be reached.
        plan.mount("tmpfs", dev, Mount.NO_SUID, "mode=755,size=1m")
        for name, minor in _DEVICES.items():
            plan.make_device(f"{dev}/{name}", os.makedev(1, minor))
        plan.make_node(f"{dev}/tty", stat.S_IFCHR | 0o666, os.makedev(5, 0))
    else:
        plan.mount("sysfs", sys, INERT)
        plan.mount("cgroup2", f"{sys}/fs/cgroup", INERT)
        plan.mount("devtmpfs", dev, Mount.NO_SUID)
        plan.remove_tree(f"{dev}/ptmx")
    for name, target in kernel_folders.DEVICE_LINKS.items():
        plan.make_symlink(f"{dev}/{name}", target)
    for name in ("pts", "shm"):
        plan.make_folder(f"{dev}/{name}")
    plan.mount("devpts", f"{dev}/pts", Mount.NO_SUID | Mount.NO_EXEC, "ptmxmode=0666,mode=0620")
    plan.mount("tmpfs", f"{dev}/shm", _DATA_ONLY, f"mode=1777,size={shape.allowance.memory_bytes}")
    # The kernel's own can't be changed, and a fork needs a new one.
    plan.make_file("/boot_id", b"", 0o444)
    plan.mount("/boot_id", _ROOT + _BOOT_ID, Mount.BIND)


def full_vm_setup() -> MachinePlan:
    """The guest's own system has mounted the rest."""
    plan = MachinePlan()
    plan.mount("none", "/", Mount.RECURSIVE | Mount.SLAVE)
    plan.mount("proc", "/proc", INERT)
    plan.umask(0o022)
    plan.make_folders(PLATFORM_FOLDER)
    plan.mount("tmpfs", PLATFORM_FOLDER, _DATA_ONLY, "mode=755")
    plan.chdir("/")
    return plan


def renewal() -> MachinePlan:
    """Makes a restored microVM differ from all the others, and then lets its commands go on."""
    plan = MachinePlan()
    plan.reseed(RANDOM, os.urandom(64))
    plan.set_clock(time.time_ns())
    # Its root may have taken that file away.
    plan.write(_BOOT_ID, f"{uuid.uuid4()}\n", harmless=ABSENT)
    plan.extend(bytes(thawing()))
    return plan


def settling() -> MachinePlan:
    """What a new kernel does once, and would else do in each guest that is restored from it."""
    plan = renewal()
    # The read has it take note of the link now, and not within a second.
    plan.await_text("/sys/class/net/eth0/carrier", "1", _CARRIER_PATIENCE_MS)
    return plan


def freezing() -> MachinePlan:
    plan = _in_folder(CGROUP)
    plan.write("cgroup.freeze", "1")
    plan.await_text("cgroup.events", "frozen 1", _FREEZE_PATIENCE_MS)
    return plan


def thawing() -> Plan:
    plan = Plan()
    plan.write("cgroup.freeze", "0", CGROUP)
    return plan


def opening_a_copy() -> MachinePlan:
    """`INDEX` and `CONTENTS` become files on the disk that have no name."""
    plan = _in_folder(DISK)
    for slot in (INDEX, CONTENTS):
        plan.make_file("copy", b"", 0o600)
        plan.open(slot, "copy", os.O_RDWR)
        plan.remove_tree("copy")
    return plan


def copying(globs: Sequence[str], most_bytes: int, most_entries: int) -> MachinePlan:
    """It must run in a fork."""
    plan = _in_folder(DISK)
    limits = {"most_bytes": most_bytes, "most_entries": most_entries}
    plan.copy_out(INDEX, "upper", "/proc/self/ns/mnt", "", globs=globs, **limits)
    return plan


def dropping_the_copy() -> Plan:
    plan = Plan()
    plan.close(INDEX)
    plan.close(CONTENTS)
    return plan


def _in_folder(slot: int) -> MachinePlan:
    plan, last = MachinePlan(), Plan()
    last.chdir("/")
    plan.finally_run(last)
    plan.enter_folder(slot)
    return plan


def counting(shape: Shape) -> MachinePlan:
    """It says `oom_kill N`, and where it can, `peak N`."""
    plan = MachinePlan()
    if shape.monitor == "libvirt":
        plan.say_file(NO_SLOT, "/proc/vmstat")
    else:
        plan.say_file(CGROUP, "memory.events")
        plan.say("peak ")
        plan.say_file(CGROUP, "memory.peak")
    return plan


@lru_cache(maxsize=256)
def confinement(user: User, workdir: str, is_restricted: bool, has_cgroup: bool) -> Confinement:
    plan, joining = Plan(), Plan()
    plan.write("/proc/self/oom_score_adj", "0", harmless=ABSENT)
    plan.unshare(Namespace.CGROUP)
    if is_restricted:
        plan.capabilities(syscalls.ROOT_CAPABILITIES, syscalls.ROOT_CAPABILITIES)
    plan.become(user.uid, user.gid, user.groups)
    plan.chdir(workdir)
    if not has_cgroup:
        return Confinement(bytes(plan), user.uid)
    joining.write("", "0", slot=FIRST_SLOT)
    return Confinement(bytes(plan), user.uid, CGROUP, bytes(joining))
