"""Calls to live sandboxes: what a client and a node say over one WebSocket, for any number of them.

The client opens `PATH` with any valid ticket as its bearer token. Each frame is MessagePack: a
list of `Request` one way, and a list of `Response` the other, in any order.

Every call is safe to send again after the connection drops or the node's daemon restarts. Those
that act carry a key or an offset, and act once.

A call that acts or reads a file wakes a paused sandbox, and is answered once it runs.
"""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from dsec.api import RuleChange, Stream
from dsec.spec import Name, Port, Record, SandboxPath, Terminal, Text, VariableName
from dsec.units import MIB

PATH = "/v1/sandbox/calls"
VERSION = 1
VERSION_HEADER = "DSec-Calls-Version"

# The most of a file, or of a stream, that one call moves.
CHUNK_BYTES = MIB
# A command with its input, or an HTTP request with its body.
MAX_INPUT_BYTES = 12 * MIB
MAX_HTTP_RESPONSE_BYTES = 64 * MIB
# Of a frame from the client. The node drops a connection that sends more.
MAX_REQUEST_FRAME_BYTES = 16 * MIB
# Past this many unanswered requests on a connection, the node answers `Unavailable`.
MAX_CALLS_IN_FLIGHT = 65536

# Names a command within its sandbox. The empty key is the script of a batch task.
Key = Annotated[str, Meta(pattern=r"^[^\x00]*$", max_length=256)]
SCRIPT_KEY = ""
Count = Annotated[int, Meta(ge=0, lt=2**62)]
Seconds = Annotated[float, Meta(gt=0, le=10**9)]
# A file name need not be UTF-8. A relative path starts at the sandbox's folder.
FilePath = Annotated[bytes, Meta(min_length=1, max_length=4095)]
# Relative, with no empty name, . or .. in it.
CallPath = Annotated[str, Meta(pattern=r"^(?!(.*/)?\.{0,2}(/|\Z))[^\x00\n]+\Z", max_length=1024)]
# What a compiler may make.
MAX_PROGRAM_BYTES = 8 * MIB


class Call(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    """Each says what it is answered with. Where it says nothing, that is None."""


class Command(Record, frozen=True, kw_only=True):
    """`script` for the shell, or `argv`."""

    script: Text | None = None
    argv: tuple[Text, ...] = ()
    cwd: SandboxPath | None = None
    # Added to the sandbox's own.
    env: dict[VariableName, Text] = {}
    # NAME or UID, with :GROUP if wanted.
    user: Name | None = None
    timeout_s: Seconds | None = None


class Output(Record, frozen=True, kw_only=True):
    """The head and tail of a stream, joined. Between them `total_bytes - len(data)` are lost."""

    data: bytes = b""
    head_bytes: int = 0
    total_bytes: int = 0


class Result(Record, frozen=True, kw_only=True):
    # 128 plus the number of the signal, if one ended it.
    exit_code: int
    stdout: Output = Output()
    stderr: Output = Output()
    timed_out: bool = False
    oom_killed: bool = False
    duration_s: float = 0
    # It is the compiler's.
    compile_failed: bool = False


class Run(Call, frozen=True, kw_only=True):
    """Run a command to its end: `Result`. It goes on if the caller leaves."""

    key: Key
    command: Command
    stdin: bytes = b""


class Start(Call, frozen=True, kw_only=True):
    """Start a command in the background, with its input open.

    Once more of a stream is unread than is kept, the command waits for `ReadOutput`. After
    `patience_s` without a first read, or ten minutes or more without a next one, it goes on, and
    the stream keeps its head and tail.
    """

    key: Key
    command: Command
    # With one, all output comes on stdout.
    terminal: Terminal | None = None
    patience_s: Seconds = 10


class OpenShell(Call, frozen=True, kw_only=True):
    """Start a shell with the folder, variables and user of `command`. `Kill` closes it."""

    key: Key
    command: Command = Command()


class RunInShell(Call, frozen=True, kw_only=True):
    """`Result`. One runs at a time, in order. `Conflict` if the shell has exited."""

    key: Key
    shell: Key
    script: Text
    timeout_s: Seconds | None = None


class Wait(Call, frozen=True, kw_only=True):
    """`Result`. The command no longer waits for a reader of the streams in `unread`."""

    key: Key
    unread: tuple[Stream, ...] = ()


class ReadOutput(Call, frozen=True, kw_only=True):
    """`Chunk`, once there is something to say. It acknowledges all before `offset`."""

    key: Key
    stream: Stream
    offset: Count


class Chunk(Record, frozen=True, kw_only=True):
    # Past the offset asked for, if bytes were dropped.
    offset: int
    data: bytes
    end: bool


class WriteInput(Call, frozen=True, kw_only=True):
    """`int`: how much the command has been given in all. With no data, it only asks that.

    Send one at a time. Input to a command that no longer reads it is dropped.
    """

    key: Key
    offset: Count
    data: Annotated[bytes, Meta(max_length=CHUNK_BYTES)] = b""
    close: bool = False


class Signal(Call, frozen=True, kw_only=True):
    """To the command's process group. `serial` makes a repeat harmless."""

    key: Key
    number: Annotated[int, Meta(ge=1, le=64)]
    serial: Count


class Kill(Call, frozen=True, kw_only=True):
    """Kill the command and all that it started, if it still runs. Answered once they are gone."""

    key: Key


class Resize(Call, frozen=True, kw_only=True):
    key: Key
    terminal: Terminal


class Entry(Record, frozen=True, kw_only=True):
    """A file, a part of one, a folder or a link. What is None is left as it is, or defaulted."""

    path: FilePath
    kind: Literal["file", "folder", "symlink", "hardlink", "other"] = "file"
    # A file's bytes from `offset`, or a link's target. The part at 0 empties the file.
    data: bytes = b""
    offset: Count = 0
    # Send these with a file's last part, and with a folder after what it holds.
    mode: Annotated[int, Meta(ge=0, le=0o7777)] | None = None
    mtime_ns: Annotated[int, Meta(ge=-(2**63) + 1, le=2**63 - 1)] | None = None
    # What is new belongs to the sandbox's user, as does what names an id that the sandbox lacks.
    uid: Count | None = None
    gid: Count | None = None
    # The value of the extended attribute security.capability.
    capabilities: Annotated[bytes, Meta(max_length=64)] = b""
    # Only in answers.
    size_bytes: int = 0


class WriteEntries(Call, frozen=True, kw_only=True):
    """Write them in order, making missing folders. Calls on one sandbox are applied in order."""

    entries: Annotated[list[Entry], Meta(max_length=1024)]


class ReadFile(Call, frozen=True, kw_only=True):
    """`Entry`, with up to `CHUNK_BYTES` of a regular file. Symlinks are followed."""

    path: FilePath
    offset: Count = 0


class Stat(Call, frozen=True, kw_only=True):
    """`Entry`, with a symlink's target as its data."""

    path: FilePath
    follow: bool = True


class ListFolder(Call, frozen=True, kw_only=True):
    """`Listing`."""

    path: FilePath
    position: int = 0


class Listing(Record, frozen=True, kw_only=True):
    # As from `Stat` without following, each with its bare name. None are left when this is empty.
    entries: list[Entry]
    position: int


class Http(Call, frozen=True, kw_only=True):
    """`HttpResponse`, from a server on the sandbox's loopback."""

    key: Key
    port: Port
    method: str
    # The path and the query, already quoted.
    target: str
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b""
    timeout_s: Seconds | None = None


class HttpResponse(Record, frozen=True, kw_only=True):
    status: int
    headers: tuple[tuple[str, str], ...]
    body: bytes


class Connect(Call, frozen=True, kw_only=True):
    """Connect to a port on the sandbox's loopback. That then acts as a command from `Start`."""

    key: Key
    port: Port


class Screenshot(Call, frozen=True, kw_only=True):
    """`bytes`: a PNG of a full VM's screen."""


class Keys(Struct, frozen=True, tag=True):
    """Pressed together and let go. They have QEMU's names, such as "ctrl" and "ret"."""

    names: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=8)]


class Move(Struct, frozen=True, tag=True):
    """Of the pointer, to a pixel of the screenshot."""

    x: Count
    y: Count


class Button(Struct, frozen=True, tag=True):
    name: Literal["left", "middle", "right", "wheel-up", "wheel-down"]
    is_down: bool


InputEvent = Keys | Move | Button
MAX_INPUT_EVENTS = 4096


class Input(Call, frozen=True, kw_only=True):
    """To a full VM's keyboard and pointer, in order."""

    key: Key
    events: Annotated[tuple[InputEvent, ...], Meta(max_length=MAX_INPUT_EVENTS)]


class History(Call, frozen=True, kw_only=True):
    """`list[HistoryEntry]`: a page of the commands numbered above `after`. It is no activity."""

    after: Count = 0


class HistoryEntry(Record, frozen=True, kw_only=True):
    number: int
    key: str
    # The script, or the arguments as a shell would quote them. Cut at 64 KiB.
    command: str
    started_at: float
    # None while it runs.
    exit_code: int | None = None
    duration_s: float | None = None
    timed_out: bool = False
    oom_killed: bool = False


class Touch(Call, frozen=True, kw_only=True):
    """`float`: the seconds that the sandbox has been paused. It is activity, but wakes nothing."""


class Guard(Call, frozen=True, kw_only=True):
    """`api.Guarding`, after the change. It wakes nothing, and with no change is no activity."""

    change: RuleChange | None = None


class Build(Call, frozen=True, kw_only=True):
    """`Built`. As for `FnCall`."""

    language: Name
    code: bytes
    files: dict[CallPath, bytes] = {}


class Built(Record, frozen=True, kw_only=True):
    """With neither, the language needs no building."""

    program: bytes | None = None
    failure: Result | None = None


class FnCall(Call, frozen=True, kw_only=True):
    """`Result`, from any worker of this one's pool on the node, or `Overloaded`.

    It has no key and leaves no trace, so one that is sent again runs again.
    """

    language: Name
    # The source, or what `Build` has made of it.
    code: bytes
    files: dict[CallPath, bytes] = {}
    args: tuple[Text, ...] = ()
    stdin: bytes = b""
    timeout_s: Seconds | None = None
    # Kept of each stream, if that is less than the cluster keeps.
    output_bytes: Count | None = None


class Abandon(Call, frozen=True, kw_only=True):
    """The request with this id needs no answer. It is not answered itself."""

    request_id: int


AnyCall = (
    Run
    | Start
    | OpenShell
    | RunInShell
    | Wait
    | ReadOutput
    | WriteInput
    | Signal
    | Kill
    | Resize
    | WriteEntries
    | ReadFile
    | Stat
    | ListFolder
    | Http
    | Connect
    | Screenshot
    | Input
    | History
    | Touch
    | Guard
    | Build
    | FnCall
    | Abandon
)


class Request(Struct, array_like=True):
    id: int
    ticket: str
    # An `AnyCall`. It is decoded apart, so that a bad one fails alone.
    call: Raw


class Failure(Record, frozen=True, kw_only=True):
    # For `errors.from_code`. With an `errno`, it is what the call met inside the sandbox.
    code: str
    message: str
    errno: int = 0


class Response(Struct, array_like=True):
    id: int
    failure: Failure | None
    answer: Raw
