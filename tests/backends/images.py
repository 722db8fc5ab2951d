"""Small real images, made of this machine's programs, and the ways to use them."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

from libdsec import DSecContainerRunArgs
from tests.support.oci import Blobs, member, tar

_PROGRAMS = ("sh", "cat", "find", "grep", "id", "ln", "mv", "rm", "stat")
PASSWD = b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"


@cache
def system_layer():
    """As in Debian, /bin and /lib lead into /usr."""
    members = {}
    for program in _PROGRAMS:
        path = shutil.which(program)
        members[f"usr/bin/{program}"] = Path(path).read_bytes()
        for word in subprocess.check_output(["ldd", path], text=True).split():
            if word.startswith("/"):
                members["usr" + word.removeprefix("/usr")] = Path(word).read_bytes()
    return tar(
        *(member(name, symlink=f"usr/{name}") for name in ("bin", "lib", "lib64")),
        *(member(path, data, mode=0o755) for path, data in members.items()),
        member("etc/", mode=0o751, mtime=1_000_000),
        member("etc/passwd", PASSWD),
        member("root/", mode=0o700),
        member("tmp/", mode=0o1777),
    )


def import_image(cluster, name, *layers, **defaults):
    blobs = Blobs()
    blobs.image(*layers, **defaults)
    cluster.write(f"{name}.tar", blobs.archive())
    cluster.run(f"dimage import {name}.tar {name}")
    return name


async def start(client, image="host", **arguments):
    return await client.run_container(DSecContainerRunArgs(container_image=image, **arguments))


async def sh(sandbox, script, **arguments):
    done = await sandbox.run_shell(f"set -e; {script}", **arguments)
    assert done.exit_code == 0, done.stderr
    return done.stdout


async def sh_in(client, image, script, **arguments):
    """In a sandbox of its own."""
    async with await start(client, image, **arguments) as sandbox:
        return await sh(sandbox, script)
