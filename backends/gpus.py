"""Finds a node's GPUs, and the files of their driver that a sandbox needs beside them."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from glob import glob
from pathlib import Path
from typing import NamedTuple

from dsec.config import GpuConfig
from dsec.machine import find_program

# Below /dev, which is the platform's in every image, and is in no snapshot.
LIBRARY_FOLDER, PROGRAM_FOLDER = "/dev/gpu/lib", "/dev/gpu/bin"
_CACHED_LIBRARY = re.compile(r"^\s+(\S+) \(libc6,(?:x86-64|AArch64|64bit)[^)]*\) => (.+)$", re.M)
_BRANDS = re.compile(r"\b(nvidia|tesla|geforce|quadro)\b")


class Gpu(NamedTuple):
    device: str
    # As `--gres` names it: gpu, or gpu:TYPE.
    gres: str


class Hardware(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    # What every sandbox with a GPU gets: each file on the host, with its path inside.
    files: tuple[tuple[str, str], ...] = ()

    def files_for(self, devices: Iterable[str]) -> tuple[tuple[str, str], ...]:
        own = tuple(map(_device_file, devices))
        return own and own + self.files


def find_hardware(config: GpuConfig, devices: Iterable[str]) -> Hardware:
    """`devices` are paths, or patterns of them."""
    types = {name: f"gpu:{model}" for name, model in _models(config.information)}
    found = sorted(_devices(devices), key=lambda path: (len(path), path))
    if not found:
        return Hardware()
    gpus = (Gpu(path, types.get(os.path.basename(path), "gpu")) for path in found)
    files = {target: source for source, target in map(_device_file, _devices(config.helpers))}
    for name, path in _libraries(config.libraries):
        files.setdefault(f"{LIBRARY_FOLDER}/{name}", os.path.realpath(path))
    for path in filter(None, map(find_program, config.programs)):
        files[f"{PROGRAM_FOLDER}/{os.path.basename(path)}"] = os.path.realpath(path)
    return Hardware(tuple(gpus), tuple((source, target) for target, source in files.items()))


def with_gpu_variables(variables: dict[str, str], count: int) -> dict[str, str]:
    """Inside, the GPUs are numbered from zero, whichever they are."""
    if not count:
        return variables
    paths = {"LD_LIBRARY_PATH": LIBRARY_FOLDER, "PATH": PROGRAM_FOLDER}
    added = {
        name: ":".join(filter(None, (variables.get(name), own))) for name, own in paths.items()
    }
    return variables | added | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}


def _devices(patterns: Iterable[str]) -> set[str]:
    return {path for pattern in patterns for path in glob(pattern) if Path(path).is_char_device()}


def _device_file(path: str) -> tuple[str, str]:
    inside = path if path.startswith("/dev/") else f"/dev/{os.path.basename(path)}"
    return os.path.realpath(path), inside


def _models(pattern: str) -> Iterator[tuple[str, str]]:
    """Each device with a name for its model, such as h100 or rtx4090."""
    for path in glob(pattern):
        facts = dict(re.findall(r"^([^:\n]+):\s*(.*)$", Path(path).read_text(), re.M))
        model = re.search(
            r"([a-z]+ )?[a-z]*\d+[a-z]*", _BRANDS.sub("", facts.get("Model", "").lower())
        )
        if model and "Device Minor" in facts:
            yield f"nvidia{facts['Device Minor'].strip()}", model[0].replace(" ", "")


def _libraries(patterns: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """By the names that programs ask for. A pattern without a folder is for the linker's cache."""
    for pattern in filter(os.path.isabs, patterns):
        yield from (
            (os.path.basename(path), path) for path in glob(pattern) if os.path.isfile(path)
        )
    if ldconfig := find_program("ldconfig"):
        cache = subprocess.run([ldconfig, "-p"], capture_output=True, text=True, check=False).stdout
        for name, path in _CACHED_LIBRARY.findall(cache):
            if any(fnmatch(name, pattern) for pattern in patterns) and os.path.isfile(path):
                yield name, path
