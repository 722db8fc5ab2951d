"""`dsec up`: start the daemons that are missing, and return when the cluster takes tasks."""

import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from dsec import api, pidfile
from dsec.cluster import layout, programs, store, systemd, template
from dsec.cluster.access import Call, exclusive, require_owner, waiting_reason
from dsec.cluster.down import clear_node, stop_everything
from dsec.cluster.layout import Layout, Size
from dsec.cluster.programs import Daemon
from dsec.cluster.status import node_folders, running_nodes, sandbox_count
from dsec.config import Config, ControllerConfig, hosts_in, load_config
from dsec.errors import Conflict, DSecError, StorageFailed, Unavailable, Unsupported
from dsec.home import Home, socket_address
from dsec.tls import needs_tls
from dsec.units import MIB, format_size

# A controller reads its whole queue first, and a node finds all its sandboxes again.
_READY_TIMEOUT_S = 180
_POLL_INTERVAL_S = 0.02


class Started(NamedTuple):
    # Empty if all of them ran already.
    daemons: list[str]
    nodes: list[api.NodeInfo]
    # Where the cluster is not what was asked for, each as a sentence.
    notes: list[str]
    # Empty if there is none, or if the running controller may have another.
    tcp_url: str
    # Why the controller does not serve. Then no node was started.
    waiting: str = ""


def up(home: Home, call: Call, node_count: int | None, size: Size) -> Started:
    """What `node_count` and `size` leave open stays as the last `up` had it."""
    if sys.platform != "linux":
        raise Unsupported("a cluster runs only on Linux; set DSEC_URL to use one elsewhere")
    size.check()
    config = _prepare(home)
    with exclusive(home):
        running = running_nodes(home)
        controller = ["dsecctld"] if pidfile.holder(home.pid_file) else []
        store_notes = store.prepare(home, config.store, [*controller, *running])
        busy = [name for name in node_folders(home) if sandbox_count(home, name)]
        if node_count is None and layout.wants_no_nodes(home):
            node_count = 0
        planned = layout.plan(layout.remembered(home), node_count, size, running, busy)
        was_stopped = not (running or busy or controller)
        started: list[Daemon] = []
        try:
            start_controller(home, started)
            if waiting := waiting_reason(call):
                return Started([daemon.name for daemon in started], [], store_notes, "", waiting)
            nodes = _start_missing(home, call, planned, started)
            layout.remember(home, planned)
        except BaseException:
            # The first failure is the one to report.
            with suppress(DSecError, OSError):
                _undo(home, call, started, was_stopped=was_stopped)
            raise
    stale = _older_than_config(home)
    notes = (
        _notes(nodes, node_count, size) + _config_notes(home, config, stale, nodes) + store_notes
    )
    notes += _unmatched_sections(config, call)
    tcp_url = "" if "dsecctld" in stale else _tcp_url(config.controller)
    return Started([daemon.name for daemon in started], nodes, notes, tcp_url)


def _prepare(home: Home) -> Config:
    try:
        require_owner(home)
        if home.credentials.exists():
            raise Conflict(f"{home.path} is a node of another host's cluster; run `dsec join`")
        home.create()
        template.write_if_missing(home.config)
    except OSError as error:
        raise StorageFailed(
            f"can't keep a cluster in {home.path}: {error.strerror}; "
            "set DSEC_HOME to a folder that you can write"
        ) from None
    return load_config(home.config)


def start_controller(home: Home, started: list[Daemon]) -> None:
    """Unless it runs. Returns once it answers."""
    if pidfile.holder(home.pid_file) is None:
        started.append(programs.start_controller(home))
    _wait_for(home, started, lambda: [] if _listens(home) else ["dsecctld"])


def _start_missing(
    home: Home, call: Call, planned: Layout, started: list[Daemon]
) -> list[api.NodeInfo]:
    for name, size in planned.items():
        if pidfile.holder(home.node(name).pid_file) is None:
            # They share this machine, and no GPU may be on two of them.
            flags = layout.daemon_flags(size, len(planned)) + ["--no-gpus"] * (name != "node1")
            started.append(programs.start_node(home, name, flags))

    joined: dict[str, api.NodeInfo] = {}

    def absent() -> list[str]:
        # The pid tells this daemon from a dead one that the controller has not yet missed.
        pids = running_nodes(home)
        for node in call(api.NODES, api.Nothing()):
            if node.state != "down" and node.name in pids and node.pid == pids[node.name]:
                joined[node.name] = node
        return [name for name in planned if name not in joined]

    _wait_for(home, started, absent)
    return [joined[name] for name in planned]


def _listens(home: Home) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, socket_address(home.socket) as address:
        probe.setblocking(False)
        return probe.connect_ex(address) == 0


def _wait_for(home: Home, started: list[Daemon], absent: Callable[[], list[str]]) -> None:
    deadline = time.monotonic() + _READY_TIMEOUT_S
    while names := absent():
        for daemon in started:
            daemon.check()
        if time.monotonic() > deadline:
            raise Unavailable(
                f"{', '.join(names)}: not ready after {_READY_TIMEOUT_S} seconds (see {home.logs})"
            )
        time.sleep(_POLL_INTERVAL_S)


def _undo(home: Home, call: Call, started: list[Daemon], *, was_stopped: bool) -> None:
    """Leave the cluster as it was found. A sandbox from before is never touched."""
    if was_stopped and len(started) > 1:
        # The nodes that did start may have taken tasks from the queue already.
        with suppress(DSecError):
            stop_everything(home, call, force=True)
    for daemon in reversed(started):
        daemon.stop()
    for name in {daemon.name for daemon in started} & set(node_folders(home)):
        if not sandbox_count(home, name):
            clear_node(home, name)


def _notes(nodes: list[api.NodeInfo], node_count: int | None, size: Size) -> list[str]:
    notes = [
        f"{node.name} runs already, with {node.cpu_millis / 1000:g} CPUs and "
        f"{format_size(node.memory_bytes)}; run `dsec down` first to change its size"
        for node in nodes
        if (size.cpus and abs(size.cpus * 1000 - node.cpu_millis) > 1)
        or (size.memory_bytes and abs(size.memory_bytes - node.memory_bytes) >= MIB)
    ]
    if node_count is not None and len(nodes) > node_count:
        notes.append(f"{len(nodes)} nodes run already; run `dsec down` first to have fewer")
    if systemd.stops_at_logout():
        notes.append(
            "systemd stops this cluster when you log out; `loginctl enable-linger` keeps it"
        )
    return notes


def _config_notes(
    home: Home, config: Config, stale: list[str], nodes: list[api.NodeInfo]
) -> list[str]:
    notes = []
    if stale:
        notes.append(
            f"{home.config} has changed since {', '.join(stale)} started; "
            "to apply it, send each SIGTERM or run `dsec down`, and then `dsec up`"
        )
    if nodes and config.controller.listen and not config.node.listen:
        notes.append(
            "`listen` is set under [controller] but not under [node], so callers by TCP can "
            'submit jobs but not reach live sandboxes; set it there too, like "127.0.0.1:0"'
        )
    return notes


def _unmatched_sections(config: Config, call: Call) -> list[str]:
    """Nodes of other machines count too, once they have joined."""
    if not config.nodes:
        return []
    from hostlist import collect_hostlist

    names = [node.name for node in call(api.NODES, api.Nothing())]
    return [
        f'[nodes."{hosts}"] matches no node; this cluster has {collect_hostlist(names)}'
        for hosts in config.nodes
        if set(names).isdisjoint(hosts_in(hosts))
    ]


def _older_than_config(home: Home) -> list[str]:
    """A daemon binds its socket anew when it starts, just after it has read the settings."""
    sockets = {"dsecctld": home.socket} | {n: home.node(n).socket for n in running_nodes(home)}
    stale = []
    for name, path in sockets.items():
        with suppress(FileNotFoundError):
            if path.stat().st_mtime_ns < home.config.stat().st_mtime_ns <= time.time_ns():
                stale.append(name)
    return stale


def _tcp_url(config: ControllerConfig) -> str:
    listen = config.listen
    host, _, port = listen.rpartition(":")
    # With port 0 the kernel chooses, and only the controller's log tells which.
    if not (listen and int(port)):
        return ""
    scheme = "https" if needs_tls(listen, on_loopback=config.tls_on_loopback) else "http"
    return f"{scheme}://{socket.gethostname() if host in ('0.0.0.0', '[::]') else host}:{port}"
