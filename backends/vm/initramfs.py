"""What a microVM's kernel starts with: the agent, its first plan, and a few modules."""

import stat
from collections.abc import Iterator

from dsec.backends.agent.launcher import PROGRAM
from dsec.backends.vm.shape import MonitorName, Shape
from dsec.guest_kernel import Kernel
from dsec.hypervisor import EMULATED_KERNEL_LINE
from dsec.plan import MachinePlan, Mount

_PLAN = "plan"
# nd_pmem is last, so that its devices exist once it is loaded.
_MODULES = "virtio_blk virtio_net virtio_balloon erofs overlay virtio_pmem nd_pmem"
# Firecracker has neither PCI nor serial ports.
_MMIO_MODULES = "virtio_mmio vmw_vsock_virtio_transport"
# A panic restarts the guest at once, and a restart ends its monitor. Mapped layers lie above 4G,
# for which Linux would set aside 64M of bounce buffers that virtio never uses.
_USUAL = """console=ttyS0 quiet panic=-1 no_timer_check cryptomgr.notests rcupdate.rcu_expedited=1
    transparent_hugepage=madvise net.ifnames=0 i8042.noaux i8042.nomux i8042.dumbkbd
    swiotlb=noforce noautogroup lsm=landlock,yama,apparmor,bpf"""


def command_line(shape: Shape) -> str:
    words = f"{_USUAL} {EMULATED_KERNEL_LINE if shape.accel == 'tcg' else ''}".split()
    restart, line = ("k", "vsock") if shape.monitor == "firecracker" else ("t", "serial")
    return " ".join([*words, f"reboot={restart}", "--", "--guest", line, f"/{_PLAN}"])


def build(kernel: Kernel, monitor: MonitorName) -> bytes:
    """It blocks."""
    plan, files = MachinePlan(), {"init": PROGRAM.read_bytes()}
    for kind, name in (("devtmpfs", "dev"), ("proc", "proc"), ("sysfs", "sys")):
        plan.make_folders(f"/{name}")
        plan.mount(kind, f"/{name}", Mount.NONE)
    wanted = f"{_MMIO_MODULES} {_MODULES}" if monitor == "firecracker" else _MODULES
    for name, module in kernel.modules(wanted.split()).items():
        files[name] = module
        plan.load_module(f"/{name}")
        plan.remove_tree(f"/{name}")
    return b"".join(archive(files | {_PLAN: bytes(plan)}))


def archive(files: dict[str, bytes]) -> Iterator[bytes]:
    """cpio's `newc` form."""
    for number, (name, data) in enumerate((files | {"TRAILER!!!": b""}).items(), 1):
        fields = (number, stat.S_IFREG | 0o700, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        header = b"070701" + b"".join(b"%08x" % field for field in fields) + name.encode() + b"\0"
        for part in (header, data):
            yield part + bytes(-len(part) % 4)
