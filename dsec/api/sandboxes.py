"""Creating and finding interactive tasks."""

from typing import Annotated

from msgspec import Meta

from dsec.api.base import ErrorReply, Id, Route, Ticket, Wait
from dsec.api.jobs import TaskFilter
from dsec.spec import InteractiveSpec, Name, Record
from dsec.stacks import Credentials
from dsec.states import State

# The most sandboxes that one `Creation` may ask for.
MAX_CREATION_SANDBOXES = 100_000


class WantedSandbox(Record, frozen=True, kw_only=True):
    # Its place in `Creation.specs`.
    spec: Id = 0
    # The caller's sandbox with this key is returned instead, whatever its spec, unless that one
    # ended without ever starting.
    key: Name = ""


class Creation(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Interactive tasks, in as few jobs as can be. Each is an array unless it has a lone task."""

    specs: list[InteractiveSpec]
    sandboxes: list[WantedSandbox]
    # If set, one that is refused fails the request and the job is always an array. If not, each
    # stands or falls alone, so that a client can merge unrelated calls.
    together: bool = False
    # With `together`: each run of this many starts whole or not at all. It divides their number.
    group_size: Annotated[int, Meta(ge=1)] = 1
    # As in `Submission`.
    credentials: dict[Name, Credentials] = {}


class Created(Record, frozen=True, kw_only=True):
    """One for each that was wanted, in order: a task's id, or why there is none."""

    id: str = ""
    # Its key found it, so whoever gives up waiting should leave it alone.
    existed: bool = False
    error: ErrorReply | None = None


class SandboxInfo(Record, frozen=True, kw_only=True):
    id: str
    job_id: int
    # Zero where the job has no array.
    index: int
    name: str
    labels: dict[str, str]
    state: State
    reason: str = ""
    # It got as far as RUNNING, whatever its state is now.
    started: bool = False
    # While it is RUNNING or PAUSED.
    ticket: Ticket | None = None


class SandboxQuery(TaskFilter, frozen=True, kw_only=True):
    """With `ids`, those tasks, batch or ended ones too. Without, unfinished interactive tasks."""

    cursor: str = ""


class SandboxPage(Record, frozen=True, kw_only=True):
    sandboxes: list[SandboxInfo]
    # Pass it back for the next page. Empty on the last one.
    cursor: str = ""


class Readiness(Record, frozen=True, kw_only=True):
    """Asks which of these tasks are RUNNING, PAUSED or over. Waits up to `wait_s` while none is.

    The answer may hold only some of them; ask again for the rest. It changes nothing.
    """

    ids: tuple[str, ...]
    wait_s: Wait = 0


CREATE = Route("POST", "/v1/sandboxes", Creation, list[Created])
SANDBOXES = Route("GET", "/v1/sandboxes", SandboxQuery, SandboxPage)
READY = Route("POST", "/v1/sandboxes/ready", Readiness, list[SandboxInfo])
