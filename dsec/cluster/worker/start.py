"""`dsec vm worker start`: boot a worker VM, and return when its node takes tasks."""

import os
import platform
import re
import socket
import sys
import time
from contextlib import suppress
from ctypes.util import find_library
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import msgspec

from dsec import api, guest_kernel
from dsec.cluster import programs
from dsec.cluster.access import Call, exclusive, require_owner
from dsec.cluster.enrol import check_name, enrol
from dsec.cluster.join import wait_for_link
from dsec.cluster.worker import outfit
from dsec.cluster.worker.record import Worker, WorkerHome
from dsec.cluster.worker.sharing import find_virtiofsd
from dsec.cluster.worker.stop import forget, holds_enrolment
from dsec.config import Config, StoreConfig, load_config
from dsec.errors import Conflict, DSecError, InvalidRequest, Unavailable, Unsupported
from dsec.files import replace_file
from dsec.home import Home
from dsec.host_credentials import HostCredentials, address_of, ask_for_briefing, load_credentials
from dsec.hypervisor import KVM, QEMU, choose_accel
from dsec.machine import find_program
from dsec.store.keys import MARK
from dsec.tls import needs_tls
from dsec.units import GIB, MIB, format_size

_USUAL_CPUS, _USUAL_MEMORY_BYTES, _USUAL_DISK_BYTES = 2, 4 * GIB, 64 * GIB
# More would take an IOMMU in the guest.
MAX_CPUS = 255
# The kernel and the node's daemons take a few hundred megabytes. ext4 has no larger files.
_MEMORY_BYTES, _DISK_BYTES = (512 * MIB, 4096 * GIB), (GIB, 15 * 1024 * GIB)
# Past the ids of sandboxes, and the one by which a node reads the host's files.
_SPARE_ID_OFFSET = 65537
_POLL_INTERVAL_S, _LINK_POLL_S = 0.05, 0.5
_RESTART = "run `dsec down && dsec up`"


class Wishes(NamedTuple):
    """What is None stays as it was, for a worker that has crashed or that `dsec down` stopped."""

    cpus: int | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    listen: str | None = None
    # From `dsec enrol`, where the controller is on another host.
    credentials: Path | None = None


def start(home: Home, call: Call, name: str, wishes: Wishes) -> bool:
    """Returns whether it had to be started."""
    check_name(name)
    _check_wishes(wishes)
    require_owner(home)
    config, place, daemon = load_config(home.config), WorkerHome(home, name), None
    accel = choose_accel(config.vm)
    _check_host(accel)
    home.create()
    with exclusive(home):
        if is_missing := place.pid is None:
            was_known = place.record.exists()
            _prepare(home, call, place, wishes, config, accel)
            daemon = _start_keeper(home, place)
    try:
        _wait_until_linked(place, daemon, config.vm.boot_timeout_s)
    except BaseException:
        if daemon:
            with exclusive(home), suppress(DSecError, OSError):
                programs.stop_holders([place.pid_file])
                if not was_known:
                    forget(call, place)
        raise
    return is_missing


def _check_wishes(wishes: Wishes) -> None:
    sizes = (
        ("--mem", wishes.memory_bytes, _MEMORY_BYTES),
        ("--disk", wishes.disk_bytes, _DISK_BYTES),
    )
    for flag, size, (least, most) in sizes:
        if size is not None and not least <= size <= most:
            raise InvalidRequest(
                f"{flag} is from {format_size(least)} to {format_size(most)},"
                f" not {format_size(size)}"
            )


def _check_host(accel: str) -> None:
    needs = {
        "root": os.geteuid() == 0,
        "Linux on x86-64": (sys.platform, platform.machine()) == ("linux", "x86_64"),
        f"{KVM} or DSEC_VM_ACCEL=tcg": accel == "tcg" or os.path.exists(KVM),
        **{name: find_program(name) for name in (QEMU, "mke2fs", "unshare", "ip")},
        "virtiofsd": find_virtiofsd(),
        "libseccomp": find_library("seccomp"),
        "libvirt-python (in DSec's clone, pip install '.[vm]')": find_spec("libvirt"),
    }
    if missing := [name for name, found in needs.items() if not found]:
        raise Unsupported(f"a worker VM needs {', '.join(missing)}")


def _prepare(
    home: Home, call: Call, place: WorkerHome, wishes: Wishes, config: Config, accel: str
) -> None:
    """Leaves the worker's record and credentials, or else nothing new."""
    last = place.load()
    file = wishes.credentials or (place.credentials if last and not last.is_enrolled_here else None)
    if home.node(place.name).path.exists() or place.name == "dsecctld":
        raise Conflict(f"{place.name} is a daemon of this host; choose another name")
    if not file:
        _check_controller(home, config)
    listen = (last.listen if last else "") if wishes.listen is None else wishes.listen
    address = _settle_address(listen) if listen else None
    kernel = guest_kernel.prepare(config.vm)
    kernel.modules(outfit.MODULES)  # One that it lacks is told of here.
    credentials = _given(file, place.name) if file else _enrol(home, call, place)
    try:
        host, port = address or _settle_address(_address_towards(credentials))
        worker = Worker(
            cpus=wishes.cpus or (last.cpus if last else _USUAL_CPUS),
            memory_bytes=wishes.memory_bytes
            or (last.memory_bytes if last else _USUAL_MEMORY_BYTES),
            disk_bytes=wishes.disk_bytes or (last.disk_bytes if last else _USUAL_DISK_BYTES),
            listen=listen,
            host=host,
            port=port,
            accel=accel,
            kernel=str(kernel.image),
            store_folder=_store_folder(home, config, credentials),
            spare_id=config.node.first_id + _SPARE_ID_OFFSET,
            is_enrolled_here=not file,
        )
        place.path.parent.mkdir(0o700, exist_ok=True)
        place.path.mkdir(0o700, exist_ok=True)
        place.reason.unlink(missing_ok=True)
        replace_file(str(place.credentials), credentials.encoded())
        place.save(worker)
    except BaseException:
        if not file:
            with suppress(DSecError):
                call(api.REVOKE_ENROLMENTS, api.Revocation(names=(place.name,)))
        raise


def _check_controller(home: Home, config: Config) -> None:
    if not home.pid_file.exists():
        raise InvalidRequest(
            f"{home.path} has no controller; run `dsec up`, or give --credentials a file that"
            " `dsec enrol` made on the controller's host"
        )
    if not needs_tls(config.controller.listen, on_loopback=config.controller.tls_on_loopback):
        raise InvalidRequest(
            'a worker VM reaches the controller by TLS; set `listen = "127.0.0.1:6817"` and'
            f" `tls_on_loopback = true` under [controller] in {home.config}, and {_RESTART}"
        )


def _enrol(home: Home, call: Call, place: WorkerHome) -> HostCredentials:
    """Replacing has the tasks of a guest that crashed requeued at once."""
    try:
        return enrol(call, place.name, replace=holds_enrolment(call, place))
    except Conflict:
        raise Conflict(f"another node is called {place.name}; choose another name") from None
    except InvalidRequest:
        # The controller would ask for settings that are in the file already.
        if home.socket.stat().st_mtime_ns < home.config.stat().st_mtime_ns:
            raise InvalidRequest(
                f"{home.config} has changed since the controller started; {_RESTART}"
            ) from None
        raise


def _given(file: Path, name: str) -> HostCredentials:
    credentials = load_credentials(file, "node")
    if credentials.name != name:
        raise InvalidRequest(f"{file} is for the node {credentials.name}, and not for {name}")
    if ask_for_briefing(credentials).linked_pid:
        raise Conflict(f"a node with the credentials in {file} runs already")
    return credentials


def _store_folder(home: Home, config: Config, credentials: HostCredentials) -> str:
    told = ask_for_briefing(credentials).settings.get("store", {})
    store = msgspec.convert(told, StoreConfig)
    if store.is_s3:
        return ""
    # As for any node, this host's own settings say where it has mounted that.
    location = store.location if config.store == StoreConfig() else config.store.location
    folder = (home.path / Path(location).expanduser()).resolve()
    if not (folder / MARK).exists():
        raise Unavailable(f"this host finds no store at {folder}; mount it, or put it in S3")
    if home.path.is_relative_to(folder):
        raise Unsupported(f"a worker VM writes the store, so {folder} can't hold {home.path}")
    return str(folder)


def _address_towards(credentials: HostCredentials) -> str:
    """The one from which this host reaches the controller. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for url in credentials.urls:
            with suppress(OSError):
                probe.connect(address_of(url))
                return str(probe.getsockname()[0])
    raise Unsupported("a worker VM has only IPv4, and the controller has no such address")


def _settle_address(listen: str) -> tuple[str, int]:
    found = re.fullmatch(r"([\w.-]+)(?::(\d{1,5}))?", listen, re.ASCII)
    if not found or int(found[2] or 0) > 65535:
        raise InvalidRequest(f"--listen {listen!r} is not HOST or HOST:PORT, in IPv4")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((found[1], int(found[2] or 0)))
        except (OSError, TypeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InvalidRequest(f"can't listen on {listen}: {cause}") from None
        host, port = probe.getsockname()
    if host == "0.0.0.0":
        raise InvalidRequest("clients are sent to the address of --listen, so it must name one")
    return host, port


def _start_keeper(home: Home, place: WorkerHome) -> programs.Daemon:
    """Returns once it holds its pid file, by which others see and stop it."""
    command = ["env", f"PYTHONPATH={outfit.python_variables()['PYTHONPATH']}"]
    command += [find_program("unshare") or "unshare", "--pid", "--mount-proc", "--kill-child"]
    command += [sys.executable, "-P", "-m", "dsec.cluster.worker.keeper"]
    command += [str(home.path), place.name]
    daemon = programs.Daemon(home, place.name, command, place.pid_file)
    with suppress(DSecError):  # The wait for its link reports that.
        while place.pid is None:
            daemon.check()
            time.sleep(_POLL_INTERVAL_S)
    return daemon


def _wait_until_linked(place: WorkerHome, daemon: programs.Daemon | None, timeout_s: float) -> None:
    def check() -> None:
        if daemon:
            daemon.check()
        elif place.pid is None:
            raise Unavailable(f"{place.name} has ended (see {place.log})")

    credentials = load_credentials(place.credentials, "node")
    if cause := wait_for_link(credentials, timeout_s, check, poll_s=_LINK_POLL_S):
        hint = "" if daemon else f"; if it hangs, `dsec vm worker stop {place.name} --force`"
        raise Unavailable(
            f"{place.name}: after {timeout_s:g} seconds, which is boot_timeout_s under [vm],"
            f" {cause} (see {place.log}){hint}"
        )
