"""What a job is. Clients build a `JobSpec`, the controller stores it, and nodes run it."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from dsec.units import MIB, TIB

HOST_IMAGE = "host"
DEFAULT_PROJECT = "default"
# By this label a client finds the workers of a FnCall pool.
POOL_LABEL = "fncall-pool"
# Of those that are protected, and of those that are hidden. Each is a mount.
MAX_RULED_PATHS = 256
# Of names, of addresses and of paths, so many are kept for each sandbox. The rest are only counted.
KEPT_DENIALS = 16
# Where a sandbox with a network of its own finds DNS and the proxy, once it has rules.
GATEWAY_ADDRESS = "240.213.0.1"

# The kernel takes these as C strings, so they hold no NUL.
Text = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
Name = Annotated[str, Meta(pattern=r"^[^\x00]*$", max_length=1024)]
SandboxPath = Annotated[str, Meta(pattern=r"^[^\x00]+$", max_length=4095)]
AbsolutePath = Annotated[str, Meta(pattern=r"^/[^\x00]*$", max_length=4095)]
VariableName = Annotated[str, Meta(pattern=r"^[^\x00=]+$")]
# The floor is the smallest CPU quota that the kernel enforces: 1 ms in 100 ms.
CpuMillis = Annotated[int, Meta(ge=10, le=10**9)]
# Below this not even a shell starts, and the failure would look like the task's.
MemoryBytes = Annotated[int, Meta(ge=4 * MIB, le=1024 * TIB)]
IdleTime = Annotated[float, Meta(ge=0, le=10**9)]
Nice = Annotated[int, Meta(ge=-2147483645, le=2147483645)]
# How many of each generic resource, by NAME or NAME:TYPE.
Gres = dict[Name, Annotated[int, Meta(ge=1, le=10**15)]]
# Best effort, or latency sensitive.
LatencyClass = Literal["be", "ls"]
Backend = Literal["container", "fncall", "microvm", "vm"]
Port = Annotated[int, Meta(ge=1, le=65535)]
GpuMode = Literal["shared", "exclusive"]
Modules = Annotated[
    tuple[Annotated[str, Meta(pattern=r"^\w+(\.\w+)*$")], ...], Meta(max_length=256)
]
# Zero is no bound.
DiskBytes = Annotated[int, Meta(ge=0, le=1024 * TIB)]
RuledPaths = Annotated[tuple[SandboxPath, ...], Meta(max_length=MAX_RULED_PATHS)]
TimeLimit = Annotated[int, Meta(ge=0, le=10 * 365 * 86400)]


def is_gpu(gres: str) -> bool:
    return gres.partition(":")[0] == "gpu"


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The base of stored and wire structs. Subclasses repeat `frozen` and `kw_only`."""


class Bind(Record, frozen=True, kw_only=True):
    # The client resolves symlinks and the node follows none, so no task can redirect a bind.
    source: AbsolutePath
    target: AbsolutePath
    read_only: bool = False


class InputFile(Record, frozen=True, kw_only=True):
    """A field of the task's row, written to `path`. A relative path starts at the task's folder."""

    column: Name
    path: SandboxPath


# Which of a batch task's processes get a signal. "others" are all but the script's own.
Recipients = Literal["all", "script", "others"]


class WarningSignal(Record, frozen=True, kw_only=True):
    """A signal sent `before_s` ahead of the time limit."""

    number: Annotated[int, Meta(ge=1, le=64)]
    before_s: Annotated[int, Meta(ge=0, le=65535)]
    script_only: bool = False


class Dependency(Record, frozen=True, kw_only=True):
    kind: Literal["after", "afterany", "afterok", "afternotok", "aftercorr", "singleton"]
    # Zero for "singleton".
    job_id: Annotated[int, Meta(ge=0, lt=2**62)] = 0
    # One task of an array, or None for the whole job.
    index: Annotated[int, Meta(ge=0, lt=2**62)] | None = None
    # Only for "after".
    delay_s: TimeLimit = 0


class Dependencies(Record, frozen=True, kw_only=True):
    on: Annotated[tuple[Dependency, ...], Meta(max_length=10_000)] = ()
    # One that is met is enough, as with Slurm's `?`.
    any_one: bool = False


class Terminal(Record, frozen=True, kw_only=True):
    rows: Annotated[int, Meta(ge=0, le=65535)] = 24
    columns: Annotated[int, Meta(ge=0, le=65535)] = 80


class Foreground(Record, frozen=True, kw_only=True):
    """A client feeds the script's input and reads all its output, as `drun` does.

    The task is cancelled once that client has been away for ten minutes.
    """

    terminal: Terminal | None = None


class Rules(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a sandbox may reach, and which files it must leave alone. They can change as it runs."""

    # Whether each is allowed. `dsec.network_rules` reads them.
    network: dict[Name, bool] = {}
    # Unchangeable, and unreadable. A relative path starts at the task's folder.
    protect: RuledPaths = ()
    hide: RuledPaths = ()


class Denials(Record, frozen=True, kw_only=True, omit_defaults=False):
    """What a sandbox tried, and was refused."""

    # Connections, datagrams and lookups of names.
    connections: int = 0
    # Counted only where AppArmor reports them.
    files: int = 0
    # How often each of the first few names, addresses and paths was tried.
    targets: dict[str, int] = {}


NO_RULES, NO_DENIALS = Rules(), Denials()


class FullVM(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the node can't know about the system on a full VM's disk."""

    # It starts `dsec-agent --guest`.
    has_agent: bool = True
    # Those that calls can reach without an agent.
    ports: Annotated[tuple[Port, ...], Meta(max_length=64)] = ()


USUAL_VM = FullVM()


class InteractiveSpec(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One interactive task. What is None takes the cluster's default, or the image's."""

    name: Name = ""
    labels: dict[Name, Name] = {}
    # As in `JobSpec`.
    image: Name = HOST_IMAGE
    workspace: Name | None = None
    toolkits: tuple[Name, ...] = ()
    allow_snapshot: bool = False
    env: dict[VariableName, Text] = {}
    workdir: AbsolutePath | None = None
    # NAME or UID, with :GROUP if wanted.
    user: Name | None = None
    rules: Rules = NO_RULES
    # Limits, not reservations.
    disk_bytes: DiskBytes | None = None
    cpu_millis: CpuMillis | None = None
    memory_bytes: MemoryBytes | None = None
    # For all four, zero means no limit. The first stands still while the task is paused.
    time_limit_s: TimeLimit | None = None
    # Counted from the last call, also through a pause for idleness, but through no other.
    idle_stop_s: IdleTime | None = None
    idle_pause_s: IdleTime | None = None
    paused_stop_s: IdleTime | None = None
    preload: Modules = ()
    vm: FullVM = USUAL_VM

    # As in `JobSpec`. These are the job's, so tasks that are created together agree in them.
    # With "fncall" it is a worker, in a pool with its user's others that are like it.
    backend: Backend = "container"
    project: Name | None = None
    qos: Name | None = None
    latency_class: LatencyClass = "be"
    partitions: tuple[Name, ...] = ()
    constraint: Name = ""
    gres: Gres = {}
    gpu_mode: GpuMode = "shared"


class JobSpec(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One submission. An unknown field is refused, since it may ask for isolation."""

    name: Name
    comment: Name = ""
    labels: dict[Name, Name] = {}

    # Its tasks have no script, and each has an `InteractiveSpec`. Only the controller sets it.
    interactive: bool = False
    foreground: Foreground | None = None
    # Starts with `#!`, or runs under /bin/sh.
    script: bytes
    args: tuple[Text, ...] = ()
    # A host job's whole environment, or what a sealed job adds to its image's.
    env: dict[VariableName, Text] = {}
    # Where the task starts. A host job may write there and in `submit_dir`; both are resolved.
    workdir: AbsolutePath | None = None
    submit_dir: AbsolutePath | None = None
    submit_host: Name = ""

    # Indices in the text form of `IndexSet`. None is a job of one task, with no index.
    array: str | None = None
    # The most tasks that run at once, or 0 for any number.
    throttle: Annotated[int, Meta(ge=0, le=10**9)] = 0

    # None for a host job. A job with an image is sealed, and only then takes the next four.
    # An image is `HOST_IMAGE`, a name, a snapshot's reference, or else a registry's reference.
    # What every row replaces is never looked up, so it may stay as typed, with its `{column}`.
    image: Name | None = None
    # Each is a name, or `stacks.FOLDER_PREFIX` and an upload's digest. Later ones lie on top.
    workspace: Name | None = None
    toolkits: tuple[Name, ...] = ()
    # The name for a snapshot of each task that completes. In an array each needs its own.
    snapshot: Name | None = None
    # A task may ask for its own snapshot, from inside.
    allow_snapshot: bool = False
    # Each task gets a token with which it creates sandboxes. They end when it does.
    allow_sandboxes: bool = False
    backend: Backend = "container"
    # What the warm interpreter of "fncall" loads beforehand.
    preload: Modules = ()
    # With "none" it has a network of its own, from which `rules` may lead out.
    network: Literal["none", "host"] = "none"
    rules: Rules = NO_RULES
    # None takes the node's default.
    disk_bytes: DiskBytes | None = None
    binds: tuple[Bind, ...] = ()
    inputs: tuple[InputFile, ...] = ()
    collect: tuple[SandboxPath, ...] = ()

    # None takes the cluster's default, which the controller fills in at submission.
    cpu_millis: CpuMillis | None = None
    memory_bytes: MemoryBytes | None = None
    # Zero means no limit.
    time_limit_s: TimeLimit | None = None
    warning: WarningSignal | None = None
    # The CPUs and memory are limits, not reservations, as for every interactive task.
    oversubscribe: bool = False

    # Slurm's file name patterns, on the host. The client resolves symlinks up to the first `%`.
    output: AbsolutePath | None = None
    error: AbsolutePath | None = None
    append_output: bool = False

    # None takes the caller's default, or the cluster's, which the controller fills in.
    project: Name | None = None
    qos: Name | None = None
    # The CPUs of an "ls" task are always reserved.
    latency_class: LatencyClass = "be"
    nice: Nice = 0
    hold: bool = False
    # Seconds since the epoch.
    begin_at: Annotated[float, Meta(ge=0, le=2**37)] | None = None
    dependencies: Dependencies = Dependencies()
    # Whether an attempt that the platform lost runs again.
    requeue: bool = True
    # How many times a task that failed by itself runs again.
    retries: Annotated[int, Meta(ge=0, le=100)] = 0
    # Any of them will do. None is the default partition.
    partitions: tuple[Name, ...] = ()
    # Of node features, in Slurm's syntax: `dsec.constraints` reads it.
    constraint: Name = ""
    gres: Gres = {}
    gpu_mode: GpuMode = "shared"
    nodelist: tuple[Name, ...] = ()
    exclude: tuple[Name, ...] = ()

    @property
    def sealed(self) -> bool:
        return self.image is not None


class Row(Record, frozen=True, kw_only=True):
    """A manifest row as one JSON object, with what `{column}` gave its task.

    A field that is not None replaces the job's.
    """

    data: Raw
    memory_bytes: MemoryBytes | None = None
    time_limit_s: TimeLimit | None = None
    image: Name | None = None
    workspace: Name | None = None
    # All of the task's, with those that no column chose.
    toolkits: tuple[Name, ...] | None = None
    snapshot: Name | None = None


class Stack(Record, frozen=True, kw_only=True):
    """A sealed task's files and its image's defaults, pinned at submission."""

    # The name that it was asked for by, for messages.
    image: str = HOST_IMAGE
    # The host image lies below the layers.
    on_host: bool = False
    # Digests, from the bottom up. One may occur twice.
    layers: tuple[str, ...] = ()
    env: dict[str, str] = {}
    workdir: str = "/"
    user: str = "root"
    # Of a microVM's snapshot: a layer with its memory and disk, then those that it had mounted.
    machine: tuple[str, ...] = ()

    @property
    def stored(self) -> tuple[str, ...]:
        """All that it needs kept in the store."""
        return self.layers + self.machine


class Account(Record, frozen=True, kw_only=True):
    """The Unix rights with which a job touches the host: as a host job, or by a bind or `-o`."""

    uid: int
    gid: int
    groups: tuple[int, ...] = ()
