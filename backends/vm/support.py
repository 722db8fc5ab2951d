"""Which virtual machines this host can run. Nothing is started to find that out."""

import importlib.util
import os
import platform
from glob import glob

from dsec.backends.vm.shape import MonitorName
from dsec.config import VmConfig
from dsec.hypervisor import KVM, QEMU, choose_accel
from dsec.machine import find_program

_OWN_GPU = "/dev/dri/renderD128"
_DRAWERS = ("/usr/lib/*/qemu/ui-egl-headless.so", "/usr/lib*/qemu/ui-egl-headless.so")
# A cell shows only these of the host.
_SYSTEM = ("/usr/", "/opt/", "/bin/", "/sbin/")


def program(name: str) -> str:
    """Empty unless a cell can run it."""
    path = os.path.realpath(found) if (found := find_program(name)) else ""
    return path if path.startswith(_SYSTEM) else ""


class Support:
    def __init__(self, config: VmConfig, serves_layers: bool) -> None:
        self.accel = choose_accel(config)
        has_firecracker = self.accel == "kvm" and program("firecracker")
        usual: MonitorName = "firecracker" if has_firecracker else "qemu"
        self.monitor = usual if config.monitor == "auto" else config.monitor
        can_draw = os.path.exists(_OWN_GPU) and any(map(glob, _DRAWERS))
        self.render_node = _OWN_GPU if can_draw else ""
        both = {
            "an x86-64 host": platform.machine() == "x86_64",
            "a node with root, whose layers load on demand": serves_layers,
            f"{KVM}, or emulation": self.accel == "tcg" or os.path.exists(KVM),
        }
        micro = {"mke2fs": find_program("mke2fs"), "/dev/net/tun": os.path.exists("/dev/net/tun")}
        if self.monitor == "firecracker":
            micro["Firecracker 1.14 or later, with KVM"] = has_firecracker
        else:
            micro[QEMU] = program(QEMU)
        full = {name: program(name) for name in (QEMU, "qemu-img", "libvirtd")}
        has_binding = importlib.util.find_spec("libvirt") is not None
        # By the kind of machine, what it needs and does not find here.
        self.missing = {
            "microvm": [name for name, found in {**both, **micro}.items() if not found],
            "vm": [name for name, found in {**both, **full}.items() if not found]
            + ["libvirt-python"] * (not has_binding),
        }
