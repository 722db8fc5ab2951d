"""First all hosts at once, which disturbs no node that runs. Then restarts, one node at a time."""

import json
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from dsec import api
from dsec.cluster.access import Call
from dsec.cluster.deploy import on_host, ssh
from dsec.cluster.deploy.release import Release
from dsec.cluster.enrol import enrol
from dsec.cluster.join import Standing
from dsec.errors import Conflict, DSecError, PermissionDenied, StorageFailed, Unsupported
from dsec.units import MIB, format_size

T = TypeVar("T")
Verdict = Literal["ready", "started", "restarted", "unchanged", "failed", "left"]

_SCRIPT = Path(on_host.__file__).read_bytes()
_BOOTSTRAP = f"import sys; exec(sys.stdin.buffer.read({len(_SCRIPT)}))"
_NO_SUCH_COMMAND = 127
# Compiled modules and a filesystem's blocks come on top.
_ROOM_FACTOR = 2


@dataclass(frozen=True, kw_only=True)
class Wishes:
    ssh_flags: list[str]
    # For `dsec join`.
    node_flags: list[str]
    home: str = ""
    python: str = "python{}.{}".format(*sys.version_info)
    sudo: bool = False
    parallel: int = 32
    restart: bool = False
    readmit: bool = False
    only_check: bool = False


class Outcome(api.Report, frozen=True, kw_only=True):
    host: str
    verdict: Verdict
    detail: str = ""


class _Look(Struct, frozen=True):
    home: str
    likeness: str
    is_writable: bool
    free_bytes: int
    has_controller: bool
    has_release: bool
    current: str


class _Host:
    def __init__(self, shell: ssh.Shell, wishes: Wishes) -> None:
        self._shell = shell
        self._wishes = wishes

    def do(self, kind: type[T], verb: str, *arguments: object, data: bytes | Path = b"") -> T:
        """A function of `on_host`."""
        wishes = self._wishes
        request = json.dumps([verb, wishes.home, *arguments])
        command = ["sudo", "-n", "--"] * wishes.sudo + [wishes.python, "-I", "-c", _BOOTSTRAP]
        status, said = self._shell.run([*command, request], chain([_SCRIPT], _pieces(data)))
        last_line = said.strip().rpartition("\n")[2]
        if status == _NO_SUCH_COMMAND:
            raise Unsupported(f"{last_line}; install that, or name its Python with --python")
        if status:
            raise DSecError(last_line.removeprefix("dsec: ") or f"exit status {status}")
        for line in reversed(said.splitlines()):  # A login's scripts may say things too.
            try:
                return msgspec.json.decode(line, type=kind)
            except msgspec.DecodeError:
                continue
        raise DSecError(f"its login ran no command, and said {last_line!r}")

    def settle(self, release: str) -> None:
        self.do(type(None), "settle", release)


class Rollout:
    def __init__(self, call: Call, release: Release, wishes: Wishes) -> None:
        self._call = call
        self._calling = threading.Lock()
        self._release = release
        self._wishes = wishes
        self._enrolled = {each.name: each for each in call(api.ENROLMENTS, api.Nothing())}
        self._nodes = {node.name: node for node in call(api.NODES, api.Nothing())}
        # For each node that needs a restart: why, and the release to fall back on.
        self._due: dict[str, tuple[str, str]] = {}
        # A node that ran before and now does not start. Any other might do the same.
        self._broken = ""

    def run(self, names: list[str], tell: Callable[[Outcome], None]) -> None:
        """`tell` hears of each host once, from any thread."""

        def prepare(name: str) -> None:
            if outcome := _attempt(name, partial(self._prepare, name)):
                tell(outcome)

        # Unlike an executor's, these threads don't keep the command from ending at Ctrl-C.
        with ThreadPool(min(self._wishes.parallel, len(names))) as pool:
            pool.map(prepare, names, chunksize=1)
        for name in filter(self._due.__contains__, names):
            if broken := self._broken:
                tell(Outcome(host=name, verdict="left", detail=f"as it was, since {broken} failed"))
            elif outcome := _attempt(name, partial(self._restart, name)):
                self._broken = name if outcome.verdict == "failed" else ""
                tell(outcome)

    def _prepare(self, name: str) -> Outcome | None:
        release, wishes = self._release, self._wishes
        if name in self._nodes and name not in self._enrolled:
            if self._nodes[name].state != "down":
                raise Conflict("a node on the controller's host has this name")
            if not wishes.readmit:
                raise PermissionDenied("it has been revoked; --readmit enrols it again")
        with self._reach(name) as host:
            look = host.do(_Look, "look", release.name)
            _check(look, release)
            if wishes.only_check:
                has = f"has {look.current}" if look.current else "is new"
                return Outcome(host=name, verdict="ready", detail=f"{look.home} {has}")
            if not look.has_release:
                archive = release.archive()
                host.do(type(None), "install", release.name, release.commands, data=archive)
            said = host.do(str, "join", release.name, ["--standing", *wishes.node_flags])
            standing = msgspec.json.decode(said, type=Standing)
            credentials = self._credentials_for(name, standing)
            if standing.pid and not credentials and (standing.changes or wishes.restart):
                why = f"for its new {' and '.join(standing.changes)}" if standing.changes else ""
                self._due[name] = why, look.current
                return None
            try:
                host.do(str, "join", release.name, wishes.node_flags, data=credentials)
            except DSecError:
                self._broken = name if look.current else self._broken
                raise
            host.settle(release.name)
        is_new = credentials or not standing.pid
        return Outcome(host=name, verdict="started" if is_new else "unchanged")

    def _credentials_for(self, name: str, standing: Standing) -> bytes:
        """Empty if those that it has are good."""
        if standing.name not in ("", name):
            raise Conflict(f"its home is that of the node {standing.name}; deploy it by that name")
        enrolled = self._enrolled.get(name)
        if enrolled and enrolled.fingerprint == standing.fingerprint:
            if standing.problem:
                raise DSecError(standing.problem)
            return b""
        if standing.name and not standing.problem:
            raise Conflict("it is a node of another cluster; choose another --home")
        if standing.name and not self._wishes.readmit:
            raise PermissionDenied(f"{standing.problem}; --readmit enrols it again")
        if enrolled and enrolled.kind != "node":
            raise Conflict("an ingress has this name")
        if name in self._nodes and self._nodes[name].state != "down":
            raise Conflict("a node of this name runs from another host or home; revoke that first")
        with self._calling:
            return enrol(self._call, name, replace=True).encoded()

    def _restart(self, name: str) -> Outcome:
        why, previous = self._due[name]
        with self._reach(name) as host:
            try:
                host.do(str, "join", self._release.name, ["--restart", *self._wishes.node_flags])
            except DSecError as error:
                raise DSecError(f"{error}; {_fall_back(host, previous)}") from None
            host.settle(self._release.name)
        return Outcome(host=name, verdict="restarted", detail=why)

    @contextmanager
    def _reach(self, name: str) -> Iterator[_Host]:
        with ssh.connect(name, self._wishes.ssh_flags) as shell:
            yield _Host(shell, self._wishes)


def _check(look: _Look, release: Release) -> None:
    if look.likeness != on_host.likeness():
        raise Unsupported(
            f"it is {look.likeness}, and this installation is for {on_host.likeness()}; name"
            " another Python with --python, or deploy from a host like it"
        )
    if look.has_controller:
        raise Conflict(f"{look.home} is a controller's home; choose another --home")
    if not look.is_writable:
        raise PermissionDenied(f"{look.home} can't be written; add --sudo, or choose a --home")
    if not look.has_release and look.free_bytes < _ROOM_FACTOR * release.size_bytes:
        raise StorageFailed(f"{look.home} has only {format_size(look.free_bytes)} free")


def _fall_back(host: _Host, previous: str) -> str:
    if not previous:
        return "it has no earlier release to go back to"
    try:
        host.do(str, "join", previous, ["--restart"])
    except DSecError as error:
        return f"nor does it start as it was: {error}"
    return f"it runs {previous} again"


def _attempt(name: str, step: Callable[[], Outcome | None]) -> Outcome | None:
    try:
        return step()
    except (DSecError, OSError, msgspec.DecodeError) as error:
        return Outcome(host=name, verdict="failed", detail=str(error))


def _pieces(data: bytes | Path) -> Iterator[bytes]:
    if isinstance(data, bytes):
        yield data
        return
    with data.open("rb") as file:
        while piece := file.read(MIB):
            yield piece
