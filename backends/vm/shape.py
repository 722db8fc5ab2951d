"""What a machine is made of. A saved one can be restored only into the same."""

import math
from typing import Literal

from msgspec import Struct

from dsec.hypervisor import Accel
from dsec.qos.limits import Allowance
from dsec.spec import USUAL_VM, FullVM
from dsec.units import MIB

MonitorName = Literal["qemu", "firecracker", "libvirt"]

# The most that Firecracker takes.
_MAX_CPUS = 32
# For a microVM's kernel and agent, so that its commands have all of their limit.
_KERNEL_BYTES = 128 * MIB
# Linux keeps 64 bytes for each page of memory, and of every device that it maps.
_PAGE_SHARE = 64


class Drive(Struct, frozen=True, kw_only=True):
    """A layer as a read-only device."""

    layer: str
    size_bytes: int
    # By virtio-pmem, so that the guest reads the host's own pages.
    is_mapped: bool = False
    # A full VM's is one file in the layer.
    offset: int = 0
    format: Literal["raw", "qcow2"] = "raw"


class Shape(Struct, frozen=True, kw_only=True):
    """Saved on the node and in snapshots, so a new field needs a default."""

    monitor: MonitorName
    accel: Accel
    allowance: Allowance
    # From the top down.
    drives: tuple[Drive, ...]
    # Its root has no more rights over its kernel than a container's has, so file rules hold.
    is_restricted: bool = False
    # It tells the host of its free pages.
    gives_back: bool = True
    vm: FullVM = USUAL_VM
    # The host's GPU, which draws a full VM's screen.
    render_node: str = ""

    @property
    def cpus(self) -> int:
        return min(math.ceil(self.allowance.cpu_millis / 1000), _MAX_CPUS)

    @property
    def has_memory_file(self) -> bool:
        """In its cell's /dev/shm."""
        return self.monitor == "qemu"

    @property
    def memory_mib(self) -> int:
        size_bytes = self.allowance.memory_bytes
        if self.monitor != "libvirt":
            mapped_bytes = sum(drive.size_bytes for drive in self.drives if drive.is_mapped)
            size_bytes += _KERNEL_BYTES + (size_bytes + mapped_bytes) // _PAGE_SHARE
        return 2 * math.ceil(size_bytes / (2 * MIB))
