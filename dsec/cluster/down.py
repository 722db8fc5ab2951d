"""`dsec down`: stop whatever runs, and leave only the cluster's files."""

from dsec import api, pidfile
from dsec.cluster import programs
from dsec.cluster.access import Call, exclusive, require_owner, waiting_reason
from dsec.cluster.status import node_folders, running_nodes, sandbox_count
from dsec.cluster.worker.record import WorkerHome, worker_homes
from dsec.errors import Conflict, DSecError
from dsec.home import Home


def down(home: Home, call: Call, *, force: bool = False) -> bool:
    """Return whether there was anything to stop. Unless forced, no task is ever cut short."""
    if not home.logs.exists():
        return False
    require_owner(home)
    with exclusive(home):
        workers = [worker for worker in worker_homes(home) if worker.pid]
        for worker in () if force else workers:
            _refuse_if_unknown(home, call, worker)
        stopped = stop_everything(home, call, force=force)
        programs.stop_holders(worker.pid_file for worker in workers)
        return stopped or bool(workers)


def stop_everything(home: Home, call: Call, *, force: bool) -> bool:
    names, running = node_folders(home), running_nodes(home)
    controller_runs = pidfile.holder(home.pid_file) is not None
    serves = controller_runs and not (home.cluster_id.exists() and _waits(call))
    if not force:
        # First, because a controller that has been quiesced places nothing until it restarts.
        _refuse_if_busy(home, [n for n in names if not serves or n not in running])
    if serves:
        _quiesce(call, force=force)
    programs.stop_holders(home.node(name).pid_file for name in names)
    try:
        wiped = [name for name in names if clear_node(home, name)]
    finally:
        programs.stop_holders([home.pid_file])
        home.socket.unlink(missing_ok=True)
    return bool(controller_runs or running or wiped)


def clear_node(home: Home, name: str) -> bool:
    """Remove what a stopped node has left. Return whether that took a wipe."""
    node = home.node(name)
    node.socket.unlink(missing_ok=True)
    # First, since no sandbox can die while its read waits there.
    programs.stop_holders([node.layer_server_pid_file, node.gateway_pid_file])
    has_unpacked = any(path.is_dir() for path in node.layers.glob("*"))
    needed = sandbox_count(home, name) > 0 or node.cgroups.exists() or has_unpacked
    # A gateway that was killed has left its socket, and maybe its rules in the host's firewall.
    needed = needed or node.gateway_socket.exists()
    if needed:
        programs.wipe_node(home, name)
    return needed


def _refuse_if_busy(home: Home, names: list[str]) -> None:
    """These nodes have no controller to speak for them, or no daemon. Their folders tell."""
    for name in names:
        if count := sandbox_count(home, name):
            patient = (
                f"; `dctl drain {name}`"
                if home.credentials.exists()
                else ", and a daemon is not running; `dsec up`"
            )
            raise Conflict(
                f"{name} still has {count} sandbox{'es' * (count > 1)}{patient} lets the tasks"
                " finish, `dsec down --force` kills them"
            )


def _waits(call: Call) -> bool:
    try:
        return bool(waiting_reason(call))
    except DSecError:
        return False  # `_quiesce` says what is wrong.


def _refuse_if_unknown(home: Home, call: Call, place: WorkerHome) -> None:
    """Only its own controller knows whether a worker VM has tasks."""
    worker = place.load()
    if not (worker and worker.is_enrolled_here and pidfile.holder(home.pid_file)) or _waits(call):
        raise Conflict(
            f"the worker VM {place.name} may have tasks, and no controller here can tell;"
            " run `dsec vm worker stop` first, or `dsec down --force` to kill them"
        )


def _quiesce(call: Call, *, force: bool) -> None:
    try:
        call(api.QUIESCE, api.Quiesce(force=force))
    except Conflict:
        if not force:
            raise
    except DSecError as error:
        # Forced, the wipe ends the tasks, and the next controller finds that they were lost.
        if not force:
            raise type(error)(f"{error}; `dsec down --force` stops it all the same") from None
