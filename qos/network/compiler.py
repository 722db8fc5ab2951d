"""Compiles eBPF with bcc, on a node that has neither kernel headers nor bcc in this environment."""

import importlib.util
import os
import sys
import tempfile
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from dsec.errors import Unsupported
from dsec.machine import find_program

# bcc is ctypes and plain Python, so the copy for the system's interpreter suits any.
_SYSTEM_PACKAGES = ("usr/lib/python3/dist-packages", "usr/lib*/python3.*/site-packages")
# bcc brings the kernel's BPF interface itself. These are the few names that it takes from the
# headers beside that.
_TYPES = """
#pragma once
#define SIZED(bits, type) \\
    typedef unsigned type __u##bits, u##bits, __be##bits, __le##bits; \\
    typedef signed type __s##bits, s##bits;
SIZED(8, char) SIZED(16, short) SIZED(32, int) SIZED(64, long long)
typedef unsigned long size_t, uintptr_t;
typedef _Bool bool;
enum { false, true };
#define NULL ((void *)0)
#define __aligned_u64 __u64 __attribute__((aligned(8)))
#define __always_inline inline __attribute__((always_inline))
#define KERNEL_VERSION(a, b, c) ((a) << 16 | (b) << 8 | (c))
#define LINUX_VERSION_CODE KERNEL_VERSION(5, 15, 0)
#define PAGE_SIZE 4096
#define CONFIG_BPF_SYSCALL 1
"""
_EMPTY_HEADERS = """asm/page.h linux/bpf_common.h linux/log2.h linux/types.h linux/version.h
    uapi/linux/bpf.h uapi/linux/if_ether.h uapi/linux/if_packet.h uapi/linux/ptrace.h"""
_INSTALL = "install python3-bpfcc and nftables (python3-bcc on Fedora and RHEL)"


def obstacle() -> str:
    """Why this node can't have rules for addresses, if it can't. It loads nothing."""
    if os.geteuid():
        return f"this node runs without root; run it as root, and {_INSTALL}"
    if not _find_bcc():
        return f"this node has no bcc; {_INSTALL}"
    return "" if find_program("nft") else f"this node has no nft; {_INSTALL}"


def compile_program(source: str, constants: dict[str, int]) -> Any:
    """A `bcc.BPF`."""
    spec = _find_bcc()
    assert spec
    assert spec.loader
    with tempfile.TemporaryDirectory(prefix="dsec-headers-") as folder:
        headers = dict.fromkeys(_EMPTY_HEADERS.split(), "") | {"linux/kconfig.h": _TYPES}
        for name, text in headers.items():
            (path := Path(folder, "include", name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        os.environ["BCC_KERNEL_SOURCE"] = folder
        try:
            bcc = sys.modules["bcc"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(bcc)
            return bcc.BPF(text=source, cflags=[f"-D{k}={v}U" for k, v in constants.items()])
        except Exception as error:  # noqa: BLE001 (It raises nothing narrower.)
            raise Unsupported(f"bcc can't compile the filter: {error}") from None


def _find_bcc() -> ModuleSpec | None:
    """Never from this environment, where the name belongs to another project."""
    folders = [str(path) for pattern in _SYSTEM_PACKAGES for path in Path("/").glob(pattern)]
    return PathFinder.find_spec("bcc", folders)
