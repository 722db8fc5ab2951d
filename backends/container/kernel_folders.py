"""A sandbox's /dev, /sys and /proc."""

import os
from pathlib import Path

from dsec.backends.interface import Outfit
from dsec.plan import Mount, Plan

INERT = Mount.NO_SUID | Mount.NO_DEVICES | Mount.NO_EXEC

# Empty in a sandbox without file rules.
PINS_FOLDER = "/sys/fs"

_DEVICES = ("full", "null", "random", "tty", "urandom", "zero")
DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# All of /sys that a sandbox sees: what runtimes read to size their threads and pages.
_SYS_FOLDERS = ("devices/system/cpu", "devices/system/node", "kernel/mm/transparent_hugepage")
# These tell about the host or its other sandboxes, change the host, or have crashed kernels.
_MASKED_IN_PROC = """acpi asound bus cmdline dynamic_debug fs irq kallsyms kcore key-users keys kmsg
    kpagecgroup kpagecount kpageflags latency_stats mtrr pressure sched_debug scsi sysrq-trigger
    timer_list"""


def make_templates(plan: Plan, privileged: bool, slot: int) -> None:
    """Steps that make, in this folder, the read-only trees that all sandboxes share."""
    for name in ("dev", "dev/pts", "dev/shm", "sys", PINS_FOLDER[1:], "empty"):
        plan.make_folder(name)
    for name in _DEVICES:
        if privileged:
            plan.make_device(f"dev/{name}", os.stat(f"/dev/{name}").st_rdev)
        else:
            plan.make_file(f"dev/{name}", b"", 0o666)
            plan.mount(f"/dev/{name}", f"dev/{name}", Mount.BIND)
    for name, target in DEVICE_LINKS.items():
        plan.make_symlink(f"dev/{name}", target)
    plan.umask(0o022)
    shown = [f"sys/{name}" for name in _SYS_FOLDERS if Path("/sys", name).is_dir()]
    for path in shown:
        plan.make_folders(path)
        plan.mount(f"/{path}", path, Mount.BIND | Mount.RECURSIVE)
    for name in ("dev", "sys", "empty"):
        plan.clone_tree(slot, name, Mount.RECURSIVE | Mount.READ_ONLY | Mount.NO_SUID)
        # Every sandbox would copy the mounts that the clone covers.
        for path in shown if name == "sys" else ():
            plan.unmount(path)
        plan.attach(slot, name)


def mount_kernel_folders(
    plan: Plan, templates: str, root: str, shm_bytes: int, outfit: Outfit
) -> None:
    # The sandbox's namespace has its own copies, which cost less to move than to copy again.
    for name in ("sys",) if outfit.devices else ("dev", "sys"):
        plan.mount(f"{templates}/{name}", f"{root}/{name}", Mount.MOVE)
    terminals = "newinstance,ptmxmode=0666,mode=0620,max=256"
    plan.mount("devpts", f"{root}/dev/pts", Mount.NO_SUID | Mount.NO_EXEC, terminals)
    shared_memory = f"mode=1777,size={shm_bytes}"
    if outfit.has_huge_shm and _HUGE_PAGES.exists() and "[never]" not in _HUGE_PAGES.read_text():
        shared_memory += ",huge=advise"
    plan.mount("tmpfs", f"{root}/dev/shm", Mount.NO_SUID | Mount.NO_DEVICES, shared_memory)
    plan.mount("proc", f"{root}/proc", INERT)


def mount_own_dev(
    plan: Plan, templates: str, root: str, slot: int, devices: tuple[tuple[str, str], ...]
) -> None:
    """One that also has these files of the host, all read-only."""
    plan.mount("tmpfs", f"{root}/dev", INERT, "mode=755")
    usual = [(f"{templates}/dev/{name}", f"/dev/{name}") for name in _DEVICES]
    for folder in ("/dev/pts", "/dev/shm", *sorted({os.path.dirname(path) for _, path in devices})):
        plan.make_folders(root + folder)
    for source, path in (*usual, *devices):
        plan.make_file(root + path, b"", 0)
        plan.mount(source, root + path, Mount.BIND)
    for name, target in DEVICE_LINKS.items():
        plan.make_symlink(f"{root}/dev/{name}", target)
    plan.clone_tree(slot, f"{root}/dev", Mount.RECURSIVE | Mount.READ_ONLY | Mount.NO_SUID)
    plan.attach(slot, f"{root}/dev")


def mask_proc(plan: Plan, templates: str, root: str, slot: int, as_host_root: bool) -> None:
    """Each mount takes time, so what only the host's root can open is covered only for it."""
    plan.clone_tree(slot, f"{root}/proc/sys", Mount.READ_ONLY)
    plan.attach(slot, f"{root}/proc/sys")
    for name in _MASKED_IN_PROC.split():
        if os.path.exists(f"/proc/{name}") and (
            as_host_root or os.stat(f"/proc/{name}").st_mode & 0o077
        ):
            cover = f"{templates}/empty" if os.path.isdir(f"/proc/{name}") else f"{root}/dev/null"
            plan.mount(cover, f"{root}/proc/{name}", Mount.BIND)
