"""What a host keeps of each worker VM, from its start until `dsec vm worker stop`."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from dsec import pidfile
from dsec.api import Report
from dsec.errors import InvalidRequest
from dsec.files import replace_file
from dsec.home import Home


class Worker(Struct, frozen=True, kw_only=True):
    cpus: int
    memory_bytes: int
    disk_bytes: int
    # As it was asked for, and then as it was settled.
    listen: str
    host: str
    port: int
    accel: str
    kernel: str
    # Empty if the store is in S3.
    store_folder: str
    # No user has this id, or the next.
    spare_id: int
    # If not, its credentials came in a file, and are not revoked at its end.
    is_enrolled_here: bool


class WorkerStatus(Report, frozen=True, kw_only=True):
    name: str
    state: Literal["running", "stopped"]
    pid: int | None
    cpus: int
    memory_bytes: int
    disk_bytes: int
    accel: str
    address: str
    # Why it stopped, if that is known.
    reason: str


class WorkerHome:
    def __init__(self, home: Home, name: str) -> None:
        self.name = name
        self.path = _top(home) / name
        self.record = self.path / "worker.json"
        self.credentials = self.path / "credentials.json"
        self.pid_file = self.path / "keeper.pid"
        self.reason = self.path / "reason"
        self.log = home.logs / f"{name}.log"

    @property
    def pid(self) -> int | None:
        return pidfile.holder(self.pid_file)

    def load(self) -> Worker | None:
        try:
            return msgspec.json.decode(self.record.read_bytes(), type=Worker)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise InvalidRequest(f"{self.record}: {error}; remove it to start afresh") from None

    def save(self, worker: Worker) -> None:
        replace_file(str(self.record), msgspec.json.encode(worker))


def worker_homes(home: Home) -> list[WorkerHome]:
    return [WorkerHome(home, path.name) for path in sorted(_top(home).glob("*"))]


def statuses(home: Home) -> list[WorkerStatus]:
    return [_status(place, worker) for place in worker_homes(home) if (worker := place.load())]


def _status(place: WorkerHome, worker: Worker) -> WorkerStatus:
    pid, reason = place.pid, ""
    with suppress(FileNotFoundError):
        reason = place.reason.read_text()
    return WorkerStatus(
        name=place.name,
        state="running" if pid else "stopped",
        pid=pid,
        cpus=worker.cpus,
        memory_bytes=worker.memory_bytes,
        disk_bytes=worker.disk_bytes,
        accel=worker.accel,
        address=f"{worker.host}:{worker.port}",
        reason=reason,
    )


def _top(home: Home) -> Path:
    return home.path / "workers"
