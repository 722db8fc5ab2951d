"""What QEMU, Firecracker and libvirt each do for a machine, inside its cell."""

import socket
from typing import Protocol

from dsec.backends.agent.channel import AgentLost

# In the cell's files.
DISK, KERNEL, INITRAMFS = "disk", "kernel", "initramfs"


class Monitor(Protocol):
    """A step that the monitor refuses raises `DSecError`, and `AgentLost` if it has gone."""

    @property
    def saved_files(self) -> tuple[str, ...]:
        """Those of the cell that `save` writes and `restore` reads. Empty if it can't save."""

    async def boot(self) -> None: ...

    async def restore(self) -> None:
        """Start a monitor, with the saved machine in it halted."""

    async def halt(self) -> None: ...

    async def save(self) -> None:
        """After `halt`. The files exist, and are empty."""

    async def resume(self) -> None:
        """Let it run, however far a `save` had got, and whichever daemon began that."""

    async def dial(self) -> socket.socket:
        """A connection to the guest's agent. It closes when the machine ends."""

    async def loss(self) -> AgentLost:
        """Why that has closed."""

    async def close(self) -> None:
        """Let go of the monitor, which goes on."""
