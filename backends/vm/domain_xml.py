"""A full VM as libvirt is told of it. No text of a user's is in it."""

from dsec.backends.vm import support
from dsec.backends.vm.cell import AGENT_SOCKET, FILES, FOLDER, drive_path
from dsec.backends.vm.monitor import DISK
from dsec.backends.vm.shape import Shape
from dsec.hypervisor import QEMU, libvirt_domain

NAME = "sandbox"


def describe(shape: Shape) -> str:
    # QEMU's own network gives DHCP and DNS, and connects from the cell, under the cell's rules.
    forwards = "".join(f",hostfwd=tcp:127.0.0.1:{port}-:{port}" for port in set(shape.vm.ports))
    drawing = f"<graphics type='egl-headless'><gl rendernode='{shape.render_node}'/></graphics>"
    devices = f"""
        <disk type='file' device='disk'>
          <driver name='qemu' type='qcow2' discard='unmap' error_policy='report'/>
          <source file='{FILES}/{DISK}'/>
          {_chain(shape)}
          <target dev='vda' bus='virtio'/>
        </disk>
        <channel type='unix'>
          <source mode='bind' path='{FOLDER}/{AGENT_SOCKET}'/>
          <target type='virtio' name='org.dsec.agent'/>
        </channel>
        <serial type='null'/>
        <input type='tablet' bus='virtio'/>
        <video>
          <model type='virtio' primary='yes'>
            <acceleration accel3d='{"yes" if shape.render_node else "no"}'/>
          </model>
        </video>
        {drawing if shape.render_node else ""}"""
    return libvirt_domain(
        NAME,
        shape.accel,
        shape.cpus,
        shape.memory_mib,
        qemu=support.program(QEMU),
        network=forwards,
        boot="<boot dev='hd'/>",
        # An agent would forget its commands, and run them again.
        settings=f"<on_reboot>{'destroy' if shape.vm.has_agent else 'restart'}</on_reboot>",
        devices=devices,
    )


def _chain(shape: Shape) -> str:
    """It ends in an empty one, so that no file's own word on what lies below it is taken."""
    below = "<backingStore/>"
    for number, drive in reversed(list(enumerate(shape.drives))):
        part = f"<slice type='storage' offset='{drive.offset}' size='{drive.size_bytes}'/>"
        below = f"""
          <backingStore type='file'>
            <format type='{drive.format}'/>
            <source file='{drive_path(number)}'><slices>{part}</slices></source>
            {below}
          </backingStore>"""
    return below
