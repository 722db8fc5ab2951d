"""What the tests of virtual machines share."""

import os
from pathlib import Path

from benchmarks.harness.usage import with_descendants
from dsec.backends.vm.state import Notes
from libdsec import DSecMicroVMRunArgs, DSecVMRunArgs
from tests.support.features import require

DISK_IMAGE = "test-disk"


def need_machines(cluster):
    require(cluster, "EROFS mounts")


async def start_microvm(client, image="host", **args):
    args = {"memory_limit_mb": 256, "name": "machine"} | args
    return await client.run_microvm(DSecMicroVMRunArgs(container_image=image, **args))


async def start_vm(client, image=DISK_IMAGE, **args):
    args = {"memory_limit_mb": 256, "name": "machine"} | args
    return await client.run_vm(DSecVMRunArgs(container_image=image, **args))


def folder_of(cluster, sandbox):
    task = sandbox.id if "_" in sandbox.id else f"{sandbox.id}_0"
    return next(cluster.home.node("node1").sandboxes.glob(f"{task}.*"))


def monitor_of(cluster, sandbox):
    """The pid of its QEMU, or None."""
    cell = Notes.load(folder_of(cluster, sandbox)).state.reader.agent_pid
    for pid in with_descendants([cell]):
        try:
            if "qemu-system" in os.readlink(Path("/proc", str(pid), "exe")):
                return pid
        except OSError:
            continue
    return None
