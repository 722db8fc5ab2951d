"""`dsec join`: run this host's node of a cluster whose controller is elsewhere."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dsec import briefing, pidfile
from dsec.cluster import layout, programs
from dsec.cluster.access import exclusive, require_owner
from dsec.cluster.down import clear_node
from dsec.cluster.layout import Size
from dsec.cluster.status import node_folders, sandbox_count
from dsec.errors import Conflict, DSecError, InvalidRequest, Unauthenticated, Unavailable
from dsec.files import replace_file
from dsec.home import Home
from dsec.host_credentials import HostCredentials, ask_for_briefing, load_credentials

# A node finds all its sandboxes again first.
_READY_TIMEOUT_S = 180
_POLL_INTERVAL_S = 0.1


class Choices(Struct, frozen=True, omit_defaults=True):
    """Remembered from one `dsec join` to the next."""

    size: Size = Size()
    listen: str = ""
    advertise: str = ""

    def over(self, other: "Choices") -> "Choices":
        return Choices(
            self.size.over(other.size),
            self.listen or other.listen,
            self.advertise or other.advertise,
        )


class _Start(Struct, frozen=True):
    choices: Choices = Choices()
    installation: str = ""


class Standing(Struct, frozen=True):
    # Empty if this host has no credentials.
    name: str = ""
    fingerprint: str = ""
    pid: int | None = None
    # Why no controller takes them now.
    problem: str = ""
    # What a restart would bring into force.
    changes: list[str] = []


def standing(home: Home, choices: Choices) -> Standing:
    """Changes nothing."""
    _check_no_controller(home)
    if not home.credentials.exists():
        return Standing()
    credentials = load_credentials(home.credentials, "node")
    node, last = home.node(credentials.name), _last_start(home)
    found = Standing(credentials.name, credentials.pair.fingerprint, pidfile.holder(node.pid_file))
    try:
        told = ask_for_briefing(briefing.with_known_urls(credentials, node))
    except (Unauthenticated, Unavailable) as error:
        return replace(found, problem=str(error))
    differs = {
        "release": last.installation != sys.prefix,
        "flags": choices.over(last.choices) != last.choices,
        "settings": replace(told, linked_pid=None) != briefing.remembered(node),
    }
    return replace(found, changes=[what for what in differs if differs[what]])


def join(home: Home, file: Path | None, choices: Choices, *, restart: bool) -> tuple[str, bool]:
    """Returns, once the node is linked, its name and whether it had to be started."""
    choices.size.check()
    if file is None and not home.credentials.exists():
        raise InvalidRequest(f"{home.path} has joined no cluster; give a file from `dsec enrol`")
    credentials = load_credentials(file or home.credentials, "node")
    require_owner(home)
    _check_no_controller(home)
    home.create()
    with exclusive(home):
        node, daemon = home.node(credentials.name), None
        if _adopt(home, credentials) or restart:
            programs.stop_holders([node.pid_file])
        last = _last_start(home)
        if pidfile.holder(node.pid_file) is None:
            start = _Start(choices.over(last.choices), sys.prefix)
            daemon = programs.start_node(home, credentials.name, _flags(home, start.choices))
            _remember(home, start)
        try:
            _wait_until_linked(home, credentials, daemon)
        except DSecError as error:
            if daemon:
                daemon.wait_until_findable()
                # One with sandboxes kills them first, and then ends by itself.
                if isinstance(error, Unauthenticated) and not sandbox_count(home, credentials.name):
                    daemon.stop()
            if pidfile.holder(node.pid_file) is None:
                with suppress(DSecError, OSError):
                    _remember(home, last)  # The new flags may be what failed.
                    if not sandbox_count(home, credentials.name):
                        clear_node(home, credentials.name)
            raise
    return credentials.name, daemon is not None


def _check_no_controller(home: Home) -> None:
    if home.pid_file.exists():
        raise Conflict(f"{home.path} is a controller's home; give the node another DSEC_HOME")


def _adopt(home: Home, credentials: HostCredentials) -> bool:
    """Returns whether these credentials are new here."""
    for name in set(node_folders(home)) - {credentials.name}:
        if pidfile.holder(home.node(name).pid_file) or sandbox_count(home, name):
            raise Conflict(f"{home.path} has the node {name}; run `dsec down` there first")
    if home.credentials.exists() and home.credentials.read_bytes() == credentials.encoded():
        return False
    # Credentials that don't work must not replace ones that do.
    ask_for_briefing(credentials)
    replace_file(str(home.credentials), credentials.encoded())
    return True


def _flags(home: Home, choices: Choices) -> list[str]:
    flags = ["--join", str(home.credentials), *layout.daemon_flags(choices.size, 1)]
    flags += ["--listen", choices.listen] if choices.listen else []
    return flags + (["--advertise", choices.advertise] if choices.advertise else [])


def _wait_until_linked(
    home: Home, credentials: HostCredentials, daemon: programs.Daemon | None
) -> None:
    node = home.node(credentials.name)
    cause = wait_for_link(
        briefing.with_known_urls(credentials, node),
        _READY_TIMEOUT_S,
        check=daemon.check if daemon else lambda: None,
        is_awaited=lambda pid: pid == pidfile.holder(node.pid_file),
    )
    if cause:
        raise Unavailable(
            f"{credentials.name} keeps trying, but after {_READY_TIMEOUT_S} seconds {cause}"
            f" (see {home.logs})"
        )


def wait_for_link(
    credentials: HostCredentials,
    timeout_s: float,
    check: Callable[[], object],
    is_awaited: Callable[[int], bool] = bool,
    poll_s: float = _POLL_INTERVAL_S,
) -> str:
    """Returns why the node is not linked in time, if so. `check` raises once it never will be."""
    deadline, cause = time.monotonic() + timeout_s, "it has not linked"
    while time.monotonic() < deadline:
        check()
        try:
            if (pid := ask_for_briefing(credentials).linked_pid) and is_awaited(pid):
                return ""
        except Unavailable as error:
            cause = str(error)
        time.sleep(poll_s)
    return cause


def _last_start(home: Home) -> _Start:
    try:
        return msgspec.json.decode((home.path / "joined.json").read_bytes(), type=_Start)
    except (FileNotFoundError, msgspec.DecodeError):
        return _Start()


def _remember(home: Home, start: _Start) -> None:
    if start != _last_start(home):
        replace_file(str(home.path / "joined.json"), msgspec.json.encode(start))
