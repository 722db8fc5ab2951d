"""A worker's guest under libvirt. Run as a program, it boots that and ends with it.

libvirt's driver is embedded in this process, so the host needs no libvirtd. It and QEMU run as
an id that owns nothing but `FOLDER`.
"""

import os
import sys
import threading
from pathlib import Path

from dsec.cluster.worker import guest
from dsec.cluster.worker.record import Worker
from dsec.cluster.worker.syscalls import give_up_root
from dsec.hypervisor import EMULATED_KERNEL_LINE, LIBVIRT_SETTINGS, QEMU, libvirt_domain
from dsec.machine import find_program
from dsec.units import MIB

# In the keeper's own /dev, where the sockets' paths are short.
FOLDER = Path("/dev/worker")
KERNEL, DISK, CONSOLE = FOLDER / "kernel", FOLDER / "disk", FOLDER / "console"
VERDICT = "libvirt: "

# A kernel that has had an oops can't be trusted with results. A restart ends the guest.
_KERNEL_LINE = (
    f"root={guest.ROOT_TAG} rootfstype=virtiofs ro init={guest.INIT} console=ttyS0 quiet"
    " oops=panic panic=-1 reboot=t no_timer_check cryptomgr.notests i8042.noaux i8042.nokbd"
)


def describe(name: str, worker: Worker, tags: list[str]) -> str:
    network = (
        f",net={guest.NETWORK},host={guest.HOST},dns={guest.RESOLVER}"
        f",hostfwd=tcp:{worker.host}:{worker.port}-{guest.ADDRESS}:{guest.PORT}"
    )
    shares = (
        f"""<filesystem type='mount'>
              <driver type='virtiofs' queue='1024'/>
              <source socket='{FOLDER / tag}'/><target dir='{tag}'/>
            </filesystem>"""
        for tag in tags
    )
    # An emulated guest on a busy host can look locked up when it is only slow.
    last_words = EMULATED_KERNEL_LINE if worker.accel == "tcg" else "softlockup_panic=1"
    devices = f"""
        <!-- No later boot reads this disk, so nothing is flushed. -->
        <disk type='file' device='disk'>
          <driver name='qemu' type='raw' cache='unsafe' discard='unmap' error_policy='report'/>
          <source file='{DISK}'/><target dev='vda' bus='virtio'/>
        </disk>
        {"".join(shares)}
        <serial type='unix'><source mode='connect' path='{CONSOLE}'/></serial>"""
    return libvirt_domain(
        name[:32],
        worker.accel,
        worker.cpus,
        worker.memory_bytes // MIB,
        qemu=find_program(QEMU) or QEMU,
        network=network,
        boot=f"<kernel>{KERNEL}</kernel><cmdline>{_KERNEL_LINE} {last_words}</cmdline>",
        settings="""<memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>
            <on_reboot>destroy</on_reboot>""",
        devices=devices,
    )


def main(number: str, xml: str) -> None:
    import libvirt

    def serve_events() -> None:
        while True:
            libvirt.virEventRunDefaultImpl()

    def on_change(_host: object, _domain: object, event: int, _detail: int, _own: None) -> None:
        if event == libvirt.VIR_DOMAIN_EVENT_STOPPED:
            stopped.set()

    give_up_root(int(number))
    root, stopped = FOLDER / "libvirt", threading.Event()
    (root / "etc").mkdir(parents=True)
    (root / "etc" / "qemu.conf").write_text(LIBVIRT_SETTINGS)
    libvirt.registerErrorHandler(lambda *_: None, None)
    libvirt.virEventRegisterDefaultImpl()
    threading.Thread(target=serve_events, daemon=True).start()
    try:
        host = libvirt.open(f"qemu:///embed?root={root}")
        host.domainEventRegisterAny(None, libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE, on_change, None)
        host.createXML(xml)
        stopped.wait()
    except libvirt.libvirtError as error:
        print(VERDICT + " ".join(str(error).split()), flush=True)
    os._exit(0)  # The driver's threads would keep it.


if __name__ == "__main__":
    main(*sys.argv[1:])
