"""`dsec vm worker stop`: end a worker VM, and forget it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from dsec import api
from dsec.cluster import programs
from dsec.cluster.access import Call, exclusive, require_owner
from dsec.cluster.enrol import check_name
from dsec.cluster.worker.record import WorkerHome
from dsec.errors import Conflict, DSecError, NotFound, Unavailable
from dsec.home import Home
from dsec.host_credentials import load_credentials


def stop(home: Home, call: Call, name: str, *, force: bool) -> None:
    """Unless forced, no task is ever cut short."""
    check_name(name)
    require_owner(home)
    place = WorkerHome(home, name)
    if not place.path.exists():
        raise NotFound(f"there is no worker VM {name!r}; `dsec vm worker list` lists them")
    with exclusive(home):
        with _idle(call, name) if place.pid and not force else nullcontext():
            programs.stop_holders([place.pid_file])
        try:
            forget(call, place)
        except Unavailable as error:
            raise Unavailable(f"{name} has stopped, but is still enrolled: {error}") from None


def forget(call: Call, place: WorkerHome) -> None:
    """Revoking has its tasks requeued at once, with no wait for the node's timeout."""
    if holds_enrolment(call, place):
        call(api.REVOKE_ENROLMENTS, api.Revocation(names=(place.name,)))
    shutil.rmtree(place.path)


def holds_enrolment(call: Call, place: WorkerHome) -> bool:
    """Whether one was made for this worker, and has not since gone to another node."""
    if not ((worker := place.load()) and worker.is_enrolled_here):
        return False
    own = load_credentials(place.credentials, "node").pair.fingerprint
    return any(each.fingerprint == own for each in call(api.ENROLMENTS, api.Nothing()))


@contextmanager
def _idle(call: Call, name: str) -> Iterator[None]:
    """The node has no task, and gets none inside the block."""
    try:
        before = _node(call, name)
        must_drain = before is not None and not before.state.startswith("drain")
        if must_drain:
            call(api.DRAIN, api.Drain(nodes=(name,), drain=True, reason="its worker VM stops"))
    except DSecError as error:
        raise type(error)(
            f"can't learn whether {name} has tasks: {error}\n--force stops it all the same"
        ) from None
    try:
        if (node := _node(call, name)) and (count := node.task_count):
            raise Conflict(
                f"{name} has {count} task{'s' * (count > 1)}; `dctl drain {name}` lets them"
                " finish, and --force requeues batch tasks and ends interactive ones"
            )
        yield
    finally:
        if must_drain:
            call(api.DRAIN, api.Drain(nodes=(name,), drain=False))


def _node(call: Call, name: str) -> api.NodeInfo | None:
    return next((node for node in call(api.NODES, api.Nothing()) if node.name == name), None)
