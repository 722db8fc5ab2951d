"""What every backend gives the node daemon."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from msgspec import Struct

from dsec.backends.agent.messages import Confinement
from dsec.backends.agent.protocol import Agent
from dsec.calls import InputEvent
from dsec.fsmount.stacker import Stacker
from dsec.plan import NO_READINGS, Owner, Readings
from dsec.qos.limits import Allowance, OomKills, Usage
from dsec.qos.network.client import GatewayClient
from dsec.qos.pool import Pool
from dsec.spec import USUAL_VM, Account, Bind, Denials, FullVM, Stack
from dsec.spec import Backend as Kind
from dsec.stacks import Packed, Packing

# In every sandbox, for the platform's files. It is in memory, and no part of the stack.
PLATFORM_FOLDER = "/run/dsec"
CALL_FOLDER = "/tmp"
CLEARED_FOLDERS = (CALL_FOLDER, "/dev/shm", PLATFORM_FOLDER)

# When file rules are set: before anything has run, with or without files of the host's, or later.
Moment = Literal["start", "start with binds", "later"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Surroundings:
    """What the sandboxes of one job can see. Backends cache their work by its identity."""

    # None shows the host's own files, read-only, and runs as `account`.
    stack: Stack | None
    account: Account | None
    binds: tuple[Bind, ...] = ()
    network: Literal["none", "host"] = "none"
    # On the monotonic clock. The `host` image is no older than this.
    known_since: float = 0
    kind: Kind = "container"

    @property
    def boots(self) -> bool:
        """Its start may then take minutes, and can be cancelled."""
        return self.kind in ("microvm", "vm")


class OutputFiles(Struct, frozen=True):
    """Files on the host for stdout and stderr, opened with the account's rights."""

    stdout: str | None = None
    stderr: str | None = None
    append: bool = False


class Outfit(Struct, frozen=True):
    """What only some sandboxes have."""

    # It takes FnCalls, so nothing can be written outside `CLEARED_FOLDERS`.
    for_calls: bool = False
    # Files of the host, each with its path below /dev.
    devices: tuple[tuple[str, str], ...] = ()
    # A mapping in /dev/shm gets huge pages if it asks for them, where the host has any.
    has_huge_shm: bool = False


class SandboxSpec(Struct, frozen=True, kw_only=True):
    # Unique on the node. The sandbox's folder has this name.
    name: str
    surroundings: Surroundings
    allowance: Allowance
    outfit: Outfit = Outfit()
    output_files: OutputFiles = OutputFiles()
    # Small files for the platform's folder: each path, with its content and mode.
    files: tuple[tuple[str, bytes, int], ...] = ()
    # It ends with one script, so its agent can say then what it has used.
    runs_script: bool = False
    # A client waits for it, and is likely to ask for another like it.
    is_awaited: bool = False
    # Only then is root in a microVM kept from its kernel.
    has_file_rules: bool = False
    vm: FullVM = USUAL_VM
    # Run as the launcher's root in its new folder, before it is isolated.
    first_steps: bytes = b""


class SnapshotSpec(Struct, frozen=True, kw_only=True):
    # The one that the sandbox was started with.
    stack: Stack
    packing: Packing
    # Where relative globs start, and where its user's histories and credentials are.
    workdir: str
    home: str
    most_bytes: int
    most_files: int
    # A batch task's script would end its copies, so only files are kept of one.
    is_interactive: bool = False


class User(Struct, frozen=True):
    """Who a command runs as, by the ids inside."""

    uid: int
    gid: int
    # None keeps those that the sandbox was started with.
    groups: tuple[int, ...] | None = None

    @property
    def owner(self) -> Owner:
        return self.uid, self.gid


CALL_USER = User(65534, 65534, ())


class Guards(Protocol):
    """One sandbox's guard rails. They hold while the daemon is away."""

    @property
    def address(self) -> str:
        """Empty until a network rule allows something."""

    def fault(self) -> str:
        """Why its rules may not be what was asked for, through the platform's failure."""

    async def set_network(self, rules: Mapping[str, bool]) -> None: ...

    async def set_files(self, protect: Sequence[str], hide: Sequence[str], moment: Moment) -> None:
        """The paths are absolute. After `Conflict` or `InvalidRequest` nothing has changed."""

    async def denials(self, has_own_network: bool) -> Denials: ...

    def bound_writes(self, limit_bytes: int) -> bool:
        """Whether the filesystem will see to that. If not, the caller has to watch."""

    async def written_bytes(self) -> int: ...


class Screen(Protocol):
    async def screenshot(self) -> bytes:
        """As a PNG."""

    async def send(self, events: Sequence[InputEvent]) -> None: ...


class Sandbox(Protocol):
    @property
    def agent(self) -> Agent: ...

    @property
    def screen(self) -> Screen | None: ...

    @property
    def handle(self) -> bytes:
        """All that `Backend.recover` needs, in a form that later releases read."""

    @property
    def user(self) -> User:
        """Root, or in a host job the submitter."""

    @property
    def id_count(self) -> int:
        """Commands and files can have the ids below this, beside those of `user`."""

    @property
    def sink_slots(self) -> tuple[int, int]:
        """Where the agent holds the output files."""

    def confinement(self, user: User, workdir: str) -> Confinement: ...

    async def count(self, final: Readings = NO_READINGS) -> None:
        """Bring `usage` and `oom_kills` up to date, where that takes a question.

        `final` came with its script's end. Only a container's agent takes such readings.
        """

    def usage(self) -> Usage: ...

    def oom_kills(self) -> OomKills: ...

    @property
    def guards(self) -> Guards: ...

    async def snapshot(self, spec: SnapshotSpec) -> Packed:
        """Put its files, as they are at one moment, in the store. It stays as it was."""

    async def freeze(self) -> None:
        """Hold its processes still, while its agent rests. It can be done again."""

    async def thaw(self) -> None:
        """Undo that, whichever daemon did it. One that was recovered needs this or `freeze`."""

    def offer_memory(self) -> None:
        """Let its memory go to swap, until `keep_memory`."""

    async def reclaim(self) -> None:
        """Take what memory can be taken without harm. Cancel it to leave off."""

    def keep_memory(self) -> None: ...

    async def stop(self) -> None:
        """Kill all that runs in it. `Backend.remove` then takes what is left."""


class Backend(Protocol):
    stacker: Stacker
    gateway: GatewayClient
    pool: Pool

    @property
    def kinds(self) -> tuple[str, ...]:
        """Those of `--backend` that it can run."""

    @property
    def features(self) -> list[str]: ...

    @property
    def latency_classes(self) -> str:
        """What is in force, in a few words. Empty if a latency-sensitive sandbox can't start."""

    @property
    def lacks(self) -> list[str]:
        """What its sandboxes go without on this host, each as a sentence."""

    async def probe(self) -> None:
        """Once, before the rest. It raises `Unsupported` if no sandbox can start."""

    async def fetch(self, name: str, surroundings: Surroundings) -> None:
        """Bring its layers to the node, before `start`. Unlike that, it may be cancelled freely."""

    async def start(self, spec: SandboxSpec) -> Sandbox:
        """Make the sandbox and its folder. A failed step raises `OSError`, named by its purpose."""

    async def recover(self, name: str, handle: bytes) -> Sandbox:
        """Reach a sandbox that an earlier daemon started, or raise `AgentLost`."""

    async def remove(self, name: str) -> None:
        """Leave nothing of a sandbox, however far it got and whichever daemon started it."""
