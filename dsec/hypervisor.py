"""How a host runs guests: what microVMs, full VMs and worker VMs have in common."""

import os
from typing import Literal, cast, get_args

from dsec.config import VmConfig
from dsec.errors import InvalidRequest

Accel = Literal["kvm", "tcg"]

QEMU = "qemu-system-x86_64"
KVM = "/dev/kvm"
# Emulation is several times slower with the vector instructions of later processors.
EMULATED_CPU = "Westmere"
# An emulated processor does not speculate. The clock would be measured against a host that stalls.
EMULATED_KERNEL_LINE = "mitigations=off tsc=reliable nosoftlockup init_on_alloc=0"
LIBVIRT_CPUS = {
    "kvm": "<cpu mode='host-passthrough'/>",
    "tcg": f"<cpu mode='custom' check='none'><model>{EMULATED_CPU}</model></cpu>",
}
# For qemu.conf. DSec confines QEMU itself, and leaves libvirt no rights to do that with.
LIBVIRT_SETTINGS = 'stdio_handler = "file"\nsecurity_driver = "none"\nmax_core = 0\n'


def choose_accel(config: VmConfig) -> Accel:
    accel = os.environ.get("DSEC_VM_ACCEL") or config.accel
    if accel == "auto":
        return "kvm" if os.path.exists(KVM) else "tcg"
    if accel not in get_args(Accel):
        raise InvalidRequest(f"DSEC_VM_ACCEL must be kvm or tcg, not {accel!r}")
    return cast(Accel, accel)
