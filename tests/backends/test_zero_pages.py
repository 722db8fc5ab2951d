"""A saved machine without its empty pages is the same machine to QEMU."""

import os
import socket
from contextlib import asynccontextmanager
from subprocess import Popen

import pytest
from qemu.qmp import QMPClient

from dsec.backends.vm import zero_pages
from dsec.hypervisor import QEMU
from dsec.units import MIB
from tests.support.sandboxes import eventually

pytestmark = pytest.mark.machine


@asynccontextmanager
async def halted_machine(folder, flags):
    ours, theirs = socket.socketpair()
    control = f"-chardev socket,id=qmp,fd={theirs.fileno()} -mon qmp,mode=control"
    usual = "-M q35 -accel tcg -m 512 -S -nodefaults -display none"
    command = [QEMU, *usual.split(), *control.split(), *flags]
    with ours, theirs, Popen(command, cwd=folder, pass_fds=[theirs.fileno()]) as process:
        qmp = QMPClient()
        try:
            await qmp.connect(ours)
            yield qmp
            await qmp.disconnect()
        finally:
            process.kill()


async def migrated(qmp):
    return (await qmp.execute("query-migrate")).get("status") == "completed"


async def test_a_restore_gives_the_same_memory_from_a_smaller_file(tmp_path):
    content = b"".join(os.urandom(5000) + bytes(gap * 4096) for gap in (0, 1, 2, 5000, 3))
    (tmp_path / "content").write_bytes(content)
    loading = ["-device", f"loader,file=content,addr={16 * MIB},force-raw=on"]
    async with halted_machine(tmp_path, loading) as qmp:
        await qmp.execute("migrate", {"uri": "exec:cat >new && mv new state"})
        await eventually((state := tmp_path / "state").exists)
    size_bytes = state.stat().st_size
    zero_pages.drop(state)
    assert state.stat().st_size < size_bytes - MIB
    async with halted_machine(tmp_path, ["-incoming", "exec:cat state"]) as qmp:
        await eventually(lambda: migrated(qmp))
        await qmp.execute("pmemsave", {"val": 16 * MIB, "size": len(content), "filename": "read"})
    assert (tmp_path / "read").read_bytes() == content
