"""The system calls and capabilities that a sandbox has.

The allow-list is long and slow to load, so the launcher loads it once and
every sandbox inherits it. Each sandbox then loads a short one, which takes away the calls that
only its making needed.
"""

import errno
import os
import socket
import termios
from functools import cache, lru_cache
from typing import Any

from dsec.errors import Unsupported
from dsec.plan import Namespace
from dsec.qos.siblings import PR_SCHED_CORE

# Left out on purpose: bpf, io_uring, keyrings, perf events, userfaultfd, file handles, modules,
# clocks, quotas and swap. A call that is not here fails with ENOSYS, so libraries fall back.
_ALLOWED = {
    "files": """access cachestat chdir chmod chown chroot close close_range copy_file_range creat
        dup dup2 dup3 faccessat faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2
        fchown fchownat fcntl fdatasync fgetxattr flistxattr flock fremovexattr fsetxattr fstat
        fstatfs fsync ftruncate futimesat getcwd getdents getdents64 getxattr ioctl lchown
        lgetxattr link linkat listxattr llistxattr lremovexattr lseek lsetxattr lstat mkdir mkdirat
        mknod mknodat newfstatat open openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64
        pwritev pwritev2 read readahead readlink readlinkat readv removexattr rename renameat
        renameat2 rmdir sendfile setxattr splice stat statfs statx symlink symlinkat sync
        sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat utimes vmsplice
        write writev""",
    "events": """epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd
        eventfd2 futex futex_waitv inotify_add_watch inotify_init inotify_init1 inotify_rm_watch
        io_cancel io_destroy io_getevents io_pgetevents io_setup io_submit poll ppoll pselect6
        select signalfd signalfd4""",
    "memory": """brk get_mempolicy madvise map_shadow_stack mbind membarrier memfd_create mincore
        mlock mlock2 mlockall mmap mprotect mremap msync munlock munlockall munmap pkey_alloc
        pkey_free pkey_mprotect set_mempolicy""",
    "processes": """arch_prctl clone clone3 execve execveat exit exit_group fork get_robust_list
        getpgid getpgrp getpid getppid getrlimit getrusage getsid gettid kcmp personality
        pidfd_getfd pidfd_open prctl prlimit64 process_vm_readv process_vm_writev ptrace
        restart_syscall rseq set_robust_list set_tid_address setpgid setrlimit setsid unshare vfork
        wait4 waitid""",
    "scheduling": """getcpu getpriority ioprio_get ioprio_set sched_get_priority_max
        sched_get_priority_min sched_getaffinity sched_getattr sched_getparam sched_getscheduler
        sched_rr_get_interval sched_setaffinity sched_setattr sched_setparam sched_setscheduler
        sched_yield setpriority""",
    "signals": """kill pause pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask
        rt_sigqueueinfo rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack
        tgkill tkill""",
    "identity": """capget capset getegid geteuid getgid getgroups getresgid getresuid getuid
        landlock_add_rule landlock_create_ruleset landlock_restrict_self seccomp setfsgid setfsuid
        setgid setgroups setregid setresgid setresuid setreuid setuid""",
    "time": """alarm clock_getres clock_gettime clock_nanosleep getitimer gettimeofday nanosleep
        setitimer time timer_create timer_delete timer_getoverrun timer_gettime timer_settime
        timerfd_create timerfd_gettime timerfd_settime times""",
    "sockets": """accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom
        recvmmsg recvmsg sendmmsg sendmsg sendto setsockopt shutdown socket socketpair""",
    "ipc": """mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget
        msgrcv msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget""",
    "system": "getrandom sysinfo uname",
}
_CLONE_PARENT = 0x8000
_FOR_MAKING = "mount mount_setattr move_mount open_tree pivot_root sethostname setns umount2"

# By type, or by type and number. They trade blocks between files or act on a whole filesystem,
# and the files that a sandbox holds lie on the node's own.
_CLOSED_IOCTLS = (
    (0xFF00, 0x5800),  # XFS: SWAPEXT, EXCHANGE_RANGE, SHUTDOWN and all others; FIFREEZE, FITRIM
    (0xFF00, 0x9400),  # Btrfs; FICLONE, FIDEDUPERANGE
    (0xFF00, 0xF500),  # F2FS
    (0xFFFF, 0x660F),  # EXT4_IOC_MOVE_EXT
    (0xFFFF, 0x6611),  # EXT4_IOC_SWAP_BOOT
)
_NETLINK_AUDIT = 9
_MADV_HUGEPAGE = 14
_INT = 0xFFFFFFFF

_CAPABILITIES = {
    "chown": 0,
    "dac_override": 1,
    "fowner": 3,
    "fsetid": 4,
    "kill": 5,
    "setgid": 6,
    "setuid": 7,
    "setpcap": 8,
    "net_bind_service": 10,
    "net_raw": 13,
    "sys_chroot": 18,
    "setfcap": 31,
}
# The two for the network grant nothing, since the sandbox does not own its network namespace.
# Without them the kernel would refuse to execute a file that is marked with one, such as ping.
ROOT_CAPABILITIES = sum(1 << number for number in _CAPABILITIES.values())
# CAP_SYS_PTRACE, to tell whose a process is, and CAP_SYS_ADMIN, to make cgroup namespaces.
# Holding more than its commands also keeps them from changing the agent's priority or CPUs.
AGENT_CAPABILITIES = ROOT_CAPABILITIES | 1 << 19 | 1 << 21


@cache
def launcher_filter() -> bytes:
    seccomp = _library()
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.ENOSYS))
    for name in " ".join([*_ALLOWED.values(), _FOR_MAKING]).split():
        # Negative for a call that this processor or this libseccomp does not have.
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
            rules.add_rule(seccomp.ALLOW, name)
    return _compile(rules)


@cache
def argument_filter() -> bytes:
    """The launcher's second: the rules on arguments that are the same for every sandbox."""
    seccomp = _library()
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    denied, unsupported = seccomp.ERRNO(errno.EPERM), seccomp.ERRNO(errno.EAFNOSUPPORT)
    # A command could otherwise set limits that kill the agent, and blame the platform.
    rules.add_rule(denied, "prlimit64", _bits(0, _INT, 1))
    for mask, value in _CLOSED_IOCTLS:
        # The answer is that of a filesystem which lacks the request.
        rules.add_rule(seccomp.ERRNO(errno.ENOTTY), "ioctl", _bits(1, mask, value))
    for request in (termios.TIOCSTI, termios.TIOCLINUX):
        rules.add_rule(denied, "ioctl", _bits(1, _INT, request))
    # Rare protocol families are where the kernel's bugs are, and vsock has no namespace.
    rules.add_rule(unsupported, "socket", seccomp.Arg(0, seccomp.GT, socket.AF_NETLINK))
    for family in {*range(socket.AF_NETLINK)} - {socket.AF_UNIX, socket.AF_INET, socket.AF_INET6}:
        rules.add_rule(unsupported, "socket", seccomp.Arg(0, seccomp.EQ, family))
    rules.add_rule(unsupported, "socketpair", seccomp.Arg(0, seccomp.NE, socket.AF_UNIX))
    # With this answer sudo and su take the kernel to have no auditing, and carry on.
    audit = (seccomp.Arg(0, seccomp.EQ, socket.AF_NETLINK), _bits(2, _INT, _NETLINK_AUDIT))
    rules.add_rule(unsupported, "socket", *audit)
    return _compile(rules)


@cache
def sandbox_filter(runs_idle: bool) -> bytes:
    seccomp = _library()
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    denied = seccomp.ERRNO(errno.EPERM)
    for name in _FOR_MAKING.split():
        rules.add_rule(denied, name)
    # clone3 hides its flags from a filter. The sandbox's limit of no user namespaces covers it.
    for name in ("clone", "unshare"):
        rules.add_rule(denied, name, _bits(0, Namespace.USER, Namespace.USER))
    # A cookie may be read, but not made or passed on. The answer is that of a kernel with none.
    cookie_change = (_bits(0, _INT, PR_SCHED_CORE), seccomp.Arg(1, seccomp.NE, 0))
    rules.add_rule(seccomp.ERRNO(errno.EINVAL), "prctl", *cookie_change)
    if runs_idle:
        # The kernel would refuse these, which anyone may ask for elsewhere. Some programs can't
        # start a thread then, so they are told that it worked.
        ignored = seccomp.ERRNO(0)
        rules.add_rule(ignored, "sched_setattr")
        for policy in (os.SCHED_OTHER, os.SCHED_BATCH):
            mask = _INT & ~os.SCHED_RESET_ON_FORK
            rules.add_rule(ignored, "sched_setscheduler", _bits(1, mask, policy))
    return _compile(rules)


@cache
def call_filter() -> bytes:
    """Closes the ways by which a FnCall could leave something that is no file and no descendant."""
    seccomp = _library()
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    # Without clone3, which hides its flags, the C library uses clone.
    for name in ("shmget", "semget", "msgget", "mq_open", "clone3"):
        rules.add_rule(seccomp.ERRNO(errno.ENOSYS), name)
    sibling = _bits(0, _CLONE_PARENT, _CLONE_PARENT)
    rules.add_rule(seccomp.ERRNO(errno.EPERM), "clone", sibling)
    return _compile(rules)


@lru_cache(maxsize=64)
def small_pages_filter(sizes_bytes: frozenset[int]) -> bytes:
    """Ignores a request for huge pages in a mapping of one of these sizes."""
    seccomp = _library()
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    for size_bytes in sizes_bytes:
        request = (seccomp.Arg(1, seccomp.EQ, size_bytes), _bits(2, _INT, _MADV_HUGEPAGE))
        rules.add_rule(seccomp.ERRNO(0), "madvise", *request)
    return _compile(rules)


def _bits(index: int, mask: int, value: int) -> Any:
    seccomp = _library()
    return seccomp.Arg(index, seccomp.MASKED_EQ, mask, value)


def _library() -> Any:
    try:
        import pyseccomp
    except (OSError, RuntimeError):
        raise Unsupported("libseccomp is missing; install libseccomp2 or libseccomp") from None
    return pyseccomp


def _compile(rules: Any) -> bytes:
    seccomp = _library()
    rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.ERRNO(errno.ENOSYS))
    with open(os.memfd_create("seccomp"), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
