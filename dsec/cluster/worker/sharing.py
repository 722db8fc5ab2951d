"""Runs virtiofsd, by which a guest reaches one folder of the host."""

import errno
import os
import socket
import stat
import subprocess
from pathlib import Path

from dsec.machine import find_program

_PLACES = ("/usr/libexec/virtiofsd", "/usr/lib/virtiofsd", "/usr/lib/qemu/virtiofsd")
# The host's daemons would follow a link that the guest put in the store, to the cluster's secrets.
# Nor does a node make devices or pipes there, or change who may use a file.
_REFUSED_CALLS = (
    *("symlink", "symlinkat", "mknod", "mknodat"),
    *("chmod", "fchmod", "fchmodat", "chown", "lchown", "fchown", "fchownat"),
    *("setxattr", "lsetxattr", "fsetxattr"),
)
# Older releases of libseccomp have no name for it.
_FCHMODAT2 = 452
_RENAME_WHITEOUT = 4


def find_virtiofsd() -> str | None:
    return find_program("virtiofsd") or next(filter(os.path.exists, _PLACES), None)


def share(
    folder: Path, listener: socket.socket, log: socket.socket, *, may_cache: bool
) -> subprocess.Popen[bytes]:
    """Call it before any thread starts. The flags are those that both virtiofsds take."""
    command = [find_virtiofsd() or "virtiofsd", f"--fd={listener.fileno()}", "--rlimit-nofile=0"]
    cache = "always" if may_cache else "none"
    for option in (f"source={folder}", f"cache={cache}", "announce_submounts", "log_level=warn"):
        command += ["-o", option]
    return subprocess.Popen(
        command,
        stdout=log.fileno(),
        stderr=log.fileno(),
        pass_fds=[listener.fileno()],
        preexec_fn=allow_only_plain_files,
    )


def allow_only_plain_files() -> None:
    """From now on this process can make folders and plain files, and nothing else."""
    import pyseccomp

    rules, refuse = pyseccomp.SyscallFilter(pyseccomp.ALLOW), pyseccomp.ERRNO(errno.EPERM)
    for call in (*_REFUSED_CALLS, _FCHMODAT2):
        rules.add_rule(refuse, call)
    for call, mode_at in (("openat", 3), ("open", 2), ("creat", 1)):
        for bit in (stat.S_ISUID, stat.S_ISGID):
            rules.add_rule(refuse, call, pyseccomp.Arg(mode_at, pyseccomp.MASKED_EQ, bit, bit))
    # It hides its mode from a filter. Without it virtiofsd uses openat.
    rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "openat2")
    whiteout = pyseccomp.Arg(4, pyseccomp.MASKED_EQ, _RENAME_WHITEOUT, _RENAME_WHITEOUT)
    rules.add_rule(refuse, "renameat2", whiteout)
    rules.load()
