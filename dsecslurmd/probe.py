"""What this host can do, found by starting a real sandbox. `dsec doctor` prints it."""

import os
import platform
import tempfile
from pathlib import Path

from dsec.api import Finding
from dsec.backends.agent.launcher import PROGRAM
from dsec.backends.choice import open_backends
from dsec.backends.vm.support import Support
from dsec.config import Config
from dsec.errors import Unsupported
from dsec.home import Home
from dsec.store.opening import open_store

_DELEGATE = (
    "Log in through systemd (ssh or a console, not su) on a cgroup v2 host, or run as root. To "
    "delegate the CPU too, put `Delegate=cpu memory pids` under [Service] in "
    "/etc/systemd/system/user@.service.d/delegate.conf and log in again."
)
_CLASSES = "latency classes"
# For each sentence of a backend's `lacks`, by a word in it: the topic and the fix.
_FIXES = {
    "No latency": (_CLASSES, _DELEGATE),
    "core scheduling": (
        _CLASSES,
        "Use a kernel with CONFIG_SCHED_CORE, run as root, or add `cpuset` to `Delegate=` in "
        "/etc/systemd/system/user@.service.d/delegate.conf.",
    ),
    "eBPF": ("network rules", "Run as root, and: apt-get install python3-bpfcc nftables"),
    "cgroup": ("limits", _DELEGATE),
    "idmapped": ("host image", "Run as root, on Linux 5.19 or later."),
    "subuid": (
        "users inside",
        "Install uidmap, then as root: "
        "usermod --add-subuids 200000-265535 --add-subgids 200000-265535 USER",
    ),
    "EROFS": ("layers", "Run as root, on Linux 5.19 or later, with the erofs and fuse modules."),
    "Landlock": ("host sockets", "Use a kernel with version 9 of Landlock, enabled."),
}
_MACHINES = {
    "microvm": ("microVMs", "Run as root, and: apt-get install qemu-system-x86 e2fsprogs nftables"),
    "vm": (
        "full VMs",
        "Run as root, install DSec with its `vm` extra, and: "
        "apt-get install qemu-system-x86 qemu-utils libvirt-daemon libvirt-daemon-driver-qemu",
    ),
}
_MOUNTED = {"layers-file": "straight from their files", "layers-loop": "on loop devices"}
_GUARDS = {
    "ebpf": ("network rules", "They can allow names and addresses."),
    "apparmor": ("file rules", "AppArmor backs them up, and reports reads of hidden paths."),
    "disk-quotas": ("disk limits", "Project quotas hold them exactly."),
}
_IN_FORCE = {
    "idle": "Best-effort tasks run idle. Each core has one thread.",
    "idle+cookies": "Best-effort tasks run idle, and core scheduling keeps them off busy cores.",
    "idle+cpusets": "Best-effort tasks run idle, and cpusets keep them off sibling threads.",
}


async def findings(home: Home, config: Config) -> list[Finding]:
    # On the filesystem that the cluster would use, since an overlay can't lie on every kind.
    nearest = next(path for path in (home.path, *home.path.parents) if path.exists())
    try:
        with tempfile.TemporaryDirectory(prefix="dsec-probe-", dir=nearest) as folder:
            scratch = Home(folder)
            scratch.create()
            node = scratch.node("probe")
            node.create()
            async with open_backends(scratch.path, node, config, open_store(scratch)) as backend:
                await backend.probe()
                features, lacks, classes = backend.features, backend.lacks, backend.latency_classes
                machines = backend.machines.support
    except (Unsupported, OSError) as error:
        return [Finding(topic="containers", verdict="missing", detail=str(error), fix=fix(error))]

    who = "as root" if os.geteuid() == 0 else "without root"
    detail = f"A sealed sandbox starts {who}, on Linux {platform.release()}."
    found = [Finding(topic="containers", verdict="ok", detail=detail)]
    for feature in features:
        if feature.startswith("cgroup"):
            found.append(Finding(topic="cgroups", verdict="ok", detail=f"Using {feature}."))
        elif feature in _GUARDS:
            found.append(
                Finding(topic=_GUARDS[feature][0], verdict="ok", detail=_GUARDS[feature][1])
            )
        elif feature in _MOUNTED:
            detail = f"Loaded on demand, and mounted as EROFS {_MOUNTED[feature]}."
            found.append(Finding(topic="layers", verdict="ok", detail=detail))
    if classes in _IN_FORCE:
        found.append(Finding(topic=_CLASSES, verdict="ok", detail=_IN_FORCE[classes]))
    for sentence in lacks:
        topic, remedy = next(entry for word, entry in _FIXES.items() if word in sentence)
        found.append(Finding(topic=topic, verdict="limited", detail=sentence, fix=remedy))
    return found + [_machine_finding(kind, machines) for kind in _MACHINES]


def _machine_finding(kind: str, support: Support) -> Finding:
    topic, remedy = _MACHINES[kind]
    if missing := support.missing[kind]:
        detail = f"None can run here without {'; '.join(missing)}."
        return Finding(topic=topic, verdict="limited", detail=detail, fix=remedy)
    monitor = "libvirt" if kind == "vm" else support.monitor
    if support.accel == "kvm":
        return Finding(topic=topic, verdict="ok", detail=f"Under {monitor}, with KVM.")
    detail = f"Under {monitor}, by emulation, which is many times slower than KVM."
    return Finding(topic=topic, verdict="limited", detail=detail, fix="Use a host with KVM.")


def fix(error: Exception) -> str:
    """What would let sandboxes start, where that is known."""
    if os.geteuid() and _setting("kernel/apparmor_restrict_unprivileged_userns") == "1":
        profile = f'abi <abi/4.0>, profile dsec "{PROGRAM}" flags=(unconfined) {{ userns, }}'
        return (
            "AppArmor denies user namespaces to programs without a profile. Once, run: "
            f"echo '{profile}' | sudo tee /etc/apparmor.d/dsec && "
            "sudo apparmor_parser -r /etc/apparmor.d/dsec"
        )
    if _setting("user/max_user_namespaces") == "0":
        return "Allow user namespaces: sudo sysctl user.max_user_namespaces=65536"
    if os.geteuid() and _setting("kernel/unprivileged_userns_clone") == "0":
        return "Allow user namespaces: sudo sysctl kernel.unprivileged_userns_clone=1"
    if "mount overlay" in str(error):
        return "Put DSEC_HOME on ext4, XFS, Btrfs or tmpfs: not on NFS, or on another overlay."
    if "namespace" in str(error):
        return "Inside a container, run it privileged."
    return ""


def _setting(name: str) -> str:
    path = Path("/proc/sys", name)
    return path.read_text().strip() if os.access(path, os.R_OK) else ""
