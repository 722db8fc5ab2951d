"""What the scheduler asks for. The controller records each, and only then tells a node."""

from dataclasses import dataclass

from dsec.ids import AttemptId
from dsec.indices import IndexSet
from dsec.link import Outcome
from dsec.scheduler.model import Attempt, Tries
from dsec.states import State


@dataclass(slots=True)
class Place:
    """Record the attempt, and have its node start it."""

    attempt: Attempt


@dataclass(slots=True)
class RecordStart:
    """Record when the attempt started, and then call `on_start_recorded`."""

    attempt: Attempt


@dataclass(slots=True)
class Withdraw:
    """The attempt never started. Erase it: its number will be used again."""

    attempt: AttemptId


@dataclass(slots=True)
class Stop:
    """Record why the attempt is being stopped, and tell its node.

    One that is preempted has the grace time of its QoS.
    """

    attempt: Attempt


@dataclass(slots=True)
class Pause:
    """Have the node pause it as preempted. There is nothing to record: the node remembers."""

    attempt: Attempt


@dataclass(slots=True)
class Resume:
    """A preempted attempt has its room again. Tell its node."""

    attempt: Attempt


@dataclass(slots=True)
class Conclude:
    """The attempt is over. Its task is now in `state`: final, or PENDING to run again."""

    attempt: AttemptId
    outcome: Outcome
    state: State
    tries: Tries
    node: str


@dataclass(slots=True)
class Forget:
    """The node need not keep this attempt, and must not run it."""

    node: str
    attempt: AttemptId


@dataclass(slots=True)
class Recall:
    """Have the node hand back what waits there for room."""

    node: str


@dataclass(slots=True)
class CancelWaiting:
    """These tasks end as CANCELLED, with no attempt under way."""

    job_id: int
    indices: IndexSet


@dataclass(slots=True)
class FailWaiting:
    """These tasks end as BOOT_FAIL, with no attempt under way."""

    job_id: int
    indices: IndexSet
    reason: str


@dataclass(slots=True)
class Revive:
    """These tasks had ended, and now wait again with fresh allowances."""

    job_id: int
    indices: IndexSet


@dataclass(slots=True)
class SetHolds:
    """These, and no others of the job's tasks, are held whenever they wait."""

    job_id: int
    indices: IndexSet
    by_admin: IndexSet


@dataclass(slots=True)
class JobEnded:
    job_id: int


Decision = (
    Place
    | RecordStart
    | Withdraw
    | Stop
    | Pause
    | Resume
    | Conclude
    | Forget
    | Recall
    | CancelWaiting
    | FailWaiting
    | Revive
    | SetHolds
    | JobEnded
)
