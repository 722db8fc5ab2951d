"""`crun run` on a ready bundle, and `crun exec` in a container that is already running.

The bundle is what `crun spec` writes, over the host's /usr: no overlay, no seccomp filter and no
limits. A program of its own takes the samples, in namespaces that end all that it leaves.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.timing import Stopwatch, run
from dsec.machine import own_cgroups

_UNSHARE = ["unshare", "--mount", "--cgroup", "--pid", "--kill-child", "--mount-proc"]
_SYSTEM_FOLDERS = ("usr", "bin", "sbin", "lib", "lib64", "etc")


def makes_cgroups() -> bool:
    """Only on v1 can a cgroup that holds this process have crun's below it."""
    return os.geteuid() == 0 and "memory" in own_cgroups()


def sample(shell: str, count: int) -> dict[str, list[float]]:
    """The seconds of each "run", to its first output, and of each "exec", to its end."""
    with tempfile.TemporaryDirectory(prefix="bench-crun-") as folder:
        unshare = _UNSHARE if os.geteuid() == 0 else [*_UNSHARE, "--map-root-user"]
        cgroups = "cgroupfs" if makes_cgroups() else "disabled"
        program = [sys.executable, "-m", __name__, folder, cgroups, shell, str(count)]
        seconds: dict[str, list[float]] = json.loads(
            run([*unshare, *program], cwd=Path(__file__).parents[2])
        )
        return seconds


def _confine_cgroups() -> None:
    """Make our own cgroups look like the roots, and take away v2: crun refuses a hybrid host."""
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, mount_point, kind, options, *_ = line.split()
        if kind in ("cgroup", "cgroup2"):
            run(["umount", "--lazy", mount_point])
        if kind == "cgroup":
            run(["mount", "-t", "cgroup", "-o", options, "cgroup", mount_point])


def _make_bundle(bundle: Path, argv: Sequence[str]) -> Path:
    root = bundle / "rootfs"
    root.mkdir(parents=True)
    run(["crun", "spec"], cwd=bundle)
    config = json.loads((bundle / "config.json").read_text())
    config["process"] |= {"terminal": False, "args": argv}
    config["mounts"] = [mount for mount in config["mounts"] if mount["type"] != "cgroup"]
    for mount in config["mounts"]:  # An ordinary user has no such group.
        mount["options"] = [option for option in mount.get("options", []) if option != "gid=5"]
    for host in (Path("/", name) for name in _SYSTEM_FOLDERS):
        if host.is_symlink():
            (root / host.name).symlink_to(host.readlink())
        elif host.is_dir():
            where = {"source": str(host), "destination": str(host)}
            config["mounts"].append({**where, "type": "bind", "options": ["rbind", "ro"]})
    (bundle / "config.json").write_text(json.dumps(config))
    return bundle


def _start(argv: Sequence[str | Path]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _await_ready(process: subprocess.Popen[bytes]) -> None:
    assert process.stdout is not None
    if (line := process.stdout.readline()) != b"ready\n":
        raise SystemExit(f"{process.args!r} printed {line!r}")


def main(folder: Path, cgroups: str, shell: str, count: int) -> None:
    if cgroups != "disabled":
        _confine_cgroups()
    crun = ["crun", f"--root={folder}/state", f"--cgroup-manager={cgroups}"]
    brief = _make_bundle(folder / "brief", [shell, "-c", "echo ready"])
    lasting = _make_bundle(folder / "lasting", [shell, "-c", "echo ready; read"])
    seconds: dict[str, list[float]] = {"run": [], "exec": []}
    # The first of each warms the caches, and is left out.
    for _ in range(count + 1):
        started_s = time.perf_counter()
        with _start([*crun, "run", "--bundle", brief, folder.name]) as process:
            _await_ready(process)
            seconds["run"].append(time.perf_counter() - started_s)
    with _start([*crun, "run", "--bundle", lasting, folder.name]) as container:
        _await_ready(container)
        for _ in range(count + 1):
            with Stopwatch() as watch:
                argv = [*crun, "exec", folder.name, shell, "-c", "true"]
                subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=True)
            seconds["exec"].append(watch.seconds)
    print(json.dumps({name: samples[1:] for name, samples in seconds.items()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
