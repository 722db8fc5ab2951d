"""Whole images: skopeo pulls each from a registry on loopback, and tar unpacks it."""

import json
import shutil
import socket
import subprocess
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness.packages import SYSTEM_PATH, need_programs
from benchmarks.harness.ports import free_ports
from benchmarks.harness.timing import run, wait_until

_COPY = ("skopeo", "--insecure-policy", "copy", "--quiet")


@contextmanager
def registry(folder: Path) -> Iterator[str]:
    """Debian's docker-registry, with its files in `folder`. It gives HOST:PORT."""
    need_programs({"skopeo": "skopeo", "docker-registry": "docker-registry"})
    folder.mkdir()
    host, port = "127.0.0.1", free_ports(1)[0]
    storage = {"filesystem": {"rootdirectory": str(folder)}}
    config = {"version": 0.1, "storage": storage, "http": {"addr": f"{host}:{port}"}}
    (path := folder / "registry.yml").write_text(json.dumps(config))

    def listens() -> bool:
        with socket.socket() as client:
            return client.connect_ex((host, port)) == 0

    argv = [str(shutil.which("docker-registry", path=SYSTEM_PATH)), "serve", str(path)]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(listens, "the registry")
            yield f"{host}:{port}"
        finally:
            process.kill()


def push(layer: Path, reference: str) -> None:
    run([*_COPY, "--dest-tls-verify=false", f"tarball:{layer}", f"docker://{reference}"])


def burst(references: Sequence[str], script: str, folder: Path, concurrency: int) -> None:
    """One task for each reference, with no sandbox. An image is pulled once, by its first task."""
    places = {each: folder / str(number) for number, each in enumerate(set(references))}
    locks = {each: threading.Lock() for each in places}

    def task(reference: str) -> None:
        with locks[reference]:
            if not places[reference].exists():
                _pull(reference, places[reference])
        run(["sh", "-c", script], cwd=places[reference] / "root")

    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(task, references))


def _pull(reference: str, place: Path) -> None:
    (root := place / "root").mkdir(parents=True)
    blobs = place / "blobs"
    run([*_COPY, "--src-tls-verify=false", f"docker://{reference}", f"dir:{blobs}"])
    for layer in json.loads((blobs / "manifest.json").read_text())["layers"]:
        run(["tar", "-xzf", blobs / layer["digest"].removeprefix("sha256:"), "-C", root])
    shutil.rmtree(blobs)
