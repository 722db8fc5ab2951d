"""Small files: those from which a later daemon carries on, and the kernel's counters."""

import os


def replace_file(path: str, data: bytes) -> None:
    """A daemon that is killed meanwhile leaves the old file or the new one, never a part."""
    write_file(f"{path}.new", data)
    os.rename(f"{path}.new", path)


def write_file(path: str, data: bytes, mode: int = 0o600) -> None:
    """With the fewest system calls, since each lets go of the GIL and waits for it again."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


def read_start(path: str, most_bytes: int) -> bytes:
    """In one read, for the same reason."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, most_bytes)
    finally:
        os.close(descriptor)
