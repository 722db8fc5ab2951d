"""How a host runs guests: what microVMs, full VMs and worker VMs have in common."""

import os
import subprocess
from html import escape
from typing import Literal, cast, get_args

from dsec.config import VmConfig
from dsec.errors import InvalidRequest, StorageFailed
from dsec.machine import find_program

Accel = Literal["kvm", "tcg"]

QEMU = "qemu-system-x86_64"
KVM = "/dev/kvm"
# Emulation is several times slower with the vector instructions of later processors.
EMULATED_CPU = "Westmere"
# An emulated processor does not speculate. The clock would be measured against a host that stalls.
EMULATED_KERNEL_LINE = "mitigations=off tsc=reliable nosoftlockup init_on_alloc=0"
_LIBVIRT_CPUS = {
    "kvm": "<cpu mode='host-passthrough'/>",
    "tcg": f"<cpu mode='custom' check='none'><model>{EMULATED_CPU}</model></cpu>",
}
# For qemu.conf. DSec confines QEMU itself, and leaves libvirt no rights to do that with.
LIBVIRT_SETTINGS = 'stdio_handler = "file"\nsecurity_driver = "none"\nmax_core = 0\n'
# No later boot reads it, so it needs no journal, and no copies of its superblock.
_NEW_DISK = """-q -F -t ext4 -m 0 -O ^has_journal,^resize_inode,sparse_super2
    -E lazy_itable_init=1,nodiscard,num_backup_sb=0"""


def choose_accel(config: VmConfig) -> Accel:
    accel = os.environ.get("DSEC_VM_ACCEL") or config.accel
    if accel == "auto":
        return "kvm" if os.path.exists(KVM) else "tcg"
    if accel not in get_args(Accel):
        raise InvalidRequest(f"DSEC_VM_ACCEL must be kvm or tcg, not {accel!r}")
    return cast(Accel, accel)


def format_disk(path: str, size_bytes: int) -> None:
    """Make an empty file a guest's sparse ext4 disk. It blocks."""
    os.truncate(path, size_bytes)
    command = [find_program("mke2fs") or "mke2fs", *_NEW_DISK.split(), path]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise StorageFailed(f"can't make the guest's disk: {' '.join(done.stderr.split())}")


def libvirt_domain(
    name: str,
    accel: str,
    cpus: int,
    memory_mib: int,
    *,
    qemu: str,
    network: str,
    boot: str,
    settings: str,
    devices: str,
) -> str:
    """`network` has the options of QEMU's own. The last three are XML."""
    card = "virtio-net-pci,netdev=net,romfile=,bus=pcie.0,addr=0x10"
    words = ("-netdev", f"user,id=net,ipv6=off{network}", "-device", card)
    return f"""
    <domain type='{"kvm" if accel == "kvm" else "qemu"}'
            xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
      <name>{name}</name>
      <memory unit='MiB'>{memory_mib}</memory>
      <vcpu>{cpus}</vcpu>
      {_LIBVIRT_CPUS[accel]}
      <os><type arch='x86_64' machine='q35'>hvm</type>{boot}</os>
      <features><acpi/><apic/></features>
      {settings}
      <devices>
        <emulator>{escape(qemu)}</emulator>
        {devices}
        <controller type='usb' model='none'/>
        <rng model='virtio'><backend model='builtin'/></rng>
        <memballoon model='virtio' freePageReporting='on'/>
      </devices>
      <qemu:commandline>
        {"".join(f"<qemu:arg value='{word}'/>" for word in words)}
      </qemu:commandline>
    </domain>"""
