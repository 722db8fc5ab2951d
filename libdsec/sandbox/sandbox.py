"""What can be done with a sandbox."""

from collections.abc import Iterable, Mapping, Sequence
from types import NoneType
from typing import Self

from dsec import api, calls, keys
from dsec.errors import Conflict, InvalidRequest, SandboxEnded
from dsec.spec import Denials
from dsec.stacks import Kind
from dsec.states import State
from dsec.units import GIB
from libdsec import checks
from libdsec.control.tasks import Action
from libdsec.errors import ended
from libdsec.run_args import network_rules, ruled_paths
from libdsec.sandbox import download, files, pointer, snapshot, upload, web
from libdsec.sandbox.channel import Channel
from libdsec.sandbox.command import CommandResult, checked_argv, launch, new_command, result_from
from libdsec.sandbox.forward import Forward
from libdsec.sandbox.process import Process, new_terminal
from libdsec.sandbox.shell import Shell
from libdsec.sandbox.snapshot import Snapshot
from libdsec.sandbox.web import HttpResponse

_MAX_LIMIT = 2**62


class Sandbox:
    """Comes from a `DSecClient`. As a context manager it is stopped on exit."""

    def __init__(
        self, channel: Channel, info: api.SandboxInfo, index: int, *, may_be_batch: bool = False
    ) -> None:
        self._channel = channel
        self._index = index
        self._name = info.name
        self._labels = info.labels
        self._may_be_batch = may_be_batch

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    @property
    def id(self) -> str:
        """Its task's id, as `dq` shows it and `DSecClient.attach` takes it."""
        return self._channel.id

    @property
    def index(self) -> int:
        """Its place in the request. For one that was attached or listed, its index in its job."""
        return self._index

    @property
    def name(self) -> str:
        return self._name

    @property
    def labels(self) -> dict[str, str]:
        return dict(self._labels)

    async def run_shell(
        self,
        cmd: str,
        timeout: float | None = None,
        *,
        cwd: checks.StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        stdin: checks.Data | None = None,
        key: str | None = None,
    ) -> CommandResult:
        """Run `cmd` in a fresh shell: bash where the image has it, else /bin/sh.

        A second call with the same `key` returns the first one's result. Cancelling the call
        kills the command, unless it has a key.
        """
        command = new_command(checks.text("cmd", cmd), (), timeout, cwd, env, user)
        return await self._run(command, stdin, key)

    async def exec(
        self,
        argv: Sequence[checks.StrPath],
        timeout: float | None = None,
        *,
        cwd: checks.StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        stdin: checks.Data | None = None,
        key: str | None = None,
    ) -> CommandResult:
        """Like `run_shell`, but with no shell: each argument arrives as it is."""
        command = new_command(None, checked_argv(argv), timeout, cwd, env, user)
        return await self._run(command, stdin, key)

    async def open_shell(
        self,
        *,
        cwd: checks.StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        key: str | None = None,
    ) -> Shell:
        """Start a shell that keeps its state. The same `key` again returns the same one."""
        command = new_command(None, (), None, cwd, env, user)
        call = calls.OpenShell(key=checks.key_or_random(key), command=command)
        await launch(self._channel, call, NoneType, keyed=key is not None)
        return Shell(self._channel, call.key)

    async def start(
        self,
        cmd: str | Sequence[checks.StrPath],
        timeout: float | None = None,
        *,
        cwd: checks.StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        terminal: tuple[int, int] | None = None,
        key: str | None = None,
    ) -> Process:
        """Start a shell command, or a list of arguments, in the background.

        `terminal` is the rows and columns of a pty to run it on. The same `key` again returns the
        same process.
        """
        if isinstance(cmd, str):
            command = new_command(checks.text("cmd", cmd), (), timeout, cwd, env, user)
        else:
            command = new_command(None, checked_argv(cmd), timeout, cwd, env, user)
        if terminal is not None and not (isinstance(terminal, Sequence) and len(terminal) == 2):
            raise InvalidRequest(f"terminal must be (rows, columns), not {terminal!r}")
        size = None if terminal is None else new_terminal(*terminal)
        call = calls.Start(key=checks.key_or_random(key), command=command, terminal=size)
        await launch(self._channel, call, NoneType, keyed=key is not None)
        return Process(self._channel, call.key)

    def process(self, key: str) -> Process:
        """The command that was started with `key`. The empty key is a batch task's script."""
        return Process(self._channel, key if key == calls.SCRIPT_KEY else checks.key(key))

    async def read_file(self, path: checks.StrPath, *, max_bytes: int = GIB) -> bytes:
        """A regular file's bytes. One larger than `max_bytes` raises `LimitExceeded`."""
        limit = checks.integer("max_bytes", max_bytes, 0, _MAX_LIMIT)
        return await files.read_file(self._channel, checks.path("path", path), limit)

    async def write_file(
        self, path: checks.StrPath, data: checks.Data, *, mode: int | None = None
    ) -> None:
        """Write a file, making its folders. Text is written as UTF-8."""
        mode = None if mode is None else checks.integer("mode", mode, 0, 0o7777)
        content = checks.data("data", data)
        await files.write_file(self._channel, checks.path("path", path), content, mode)

    async def upload(self, src: checks.StrPath, dst: checks.StrPath) -> None:
        """Copy a local file or folder in, as `cp -r` does, with modes, times, owners and links.

        If `dst` is a folder or ends in `/` the copy goes into it, and else it becomes `dst`.
        A `src` that ends in `/.` means what that folder holds.
        """
        await upload.upload(self._channel, checks.path("src", src), checks.path("dst", dst))

    async def download(
        self,
        src: checks.StrPath,
        dst: checks.StrPath,
        *,
        max_bytes: int = 4 * GIB,
        max_entries: int = 100_000,
    ) -> None:
        """Copy a file or folder out, to a `dst` as for `upload`. Nothing is written outside it.

        Past either limit it raises `LimitExceeded`. Files that were whole by then stay.
        """
        await download.download(
            self._channel,
            checks.path("src", src),
            checks.path("dst", dst),
            checks.integer("max_bytes", max_bytes, 0, _MAX_LIMIT),
            checks.integer("max_entries", max_entries, 0, _MAX_LIMIT),
        )

    async def http(
        self,
        port: int,
        method: str = "GET",
        path: str = "/",
        *,
        params: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        body: checks.Data | None = None,
        json: object = None,
        timeout: float | None = None,
        key: str | None = None,
    ) -> HttpResponse:
        """Send one request to a server on the sandbox's own loopback."""
        header_pairs, content = web.request_content(headers, body, json)
        call = calls.Http(
            key=checks.key_or_random(key),
            port=checks.integer("port", port, 1, 65535),
            method=web.request_method(method),
            target=web.request_target(path, params),
            headers=header_pairs,
            body=content,
            timeout_s=checks.timeout_s(timeout),
        )
        return web.response_from(await self._channel.call(call, calls.HttpResponse))

    async def forward(self, port: int, local_port: int = 0) -> Forward:
        """Carry TCP from a port on this machine's loopback, by default any, to one inside."""
        forward = Forward(self._channel, checks.integer("port", port, 1, 65535))
        await forward._listen(checks.integer("local_port", local_port, 0, 65535))
        return forward

    async def screenshot(self) -> bytes:
        """A full VM's screen, as a PNG."""
        return await self._channel.call(calls.Screenshot(), bytes)

    async def type_text(self, text: str) -> None:
        """Type on a full VM's keyboard, which has the American layout. A newline is Enter."""
        await self._input(*map(calls.Keys, keys.chords_of_text(checks.text("text", text))))

    async def press(self, *chords: str) -> None:
        """Press keys, one after the other: each is like "enter", "f2" or "ctrl+alt+t"."""
        await self._input(*(calls.Keys(keys.parse_chord(checks.text("a key", c))) for c in chords))

    async def move_mouse(self, x: int, y: int) -> None:
        """To a pixel of the screenshot, counted from its top left."""
        await self._input(pointer.move(x, y))

    async def click(self, x: int, y: int, *, button: str = "left", count: int = 1) -> None:
        """With the "left", "middle" or "right" button."""
        await self._input(pointer.move(x, y), *pointer.clicks(button, count))

    async def drag(self, start: tuple[int, int], end: tuple[int, int]) -> None:
        """With the left button held."""
        down, up = pointer.clicks("left", 1)
        await self._input(pointer.move(*start), down, pointer.move(*end), up)

    async def scroll(self, steps: int) -> None:
        """Turn the wheel: down, or with a negative number up."""
        await self._input(*pointer.turns(steps))

    async def pack_diff(
        self,
        name: str,
        *,
        kind: Kind = "image",
        exclude: str | Iterable[str] = (),
        keep_all: bool = False,
    ) -> Snapshot:
        """Pack its files as they are at one moment, under `name`. It runs on.

        A workspace or a toolkit is the changes alone. What matches `exclude` is dropped, and so
        are shell histories, credentials and temporary files, unless `keep_all` is set.
        """
        return await snapshot.pack(self._channel, name, kind, exclude, keep_all)

    async def fork(self, n: int, timeout: float | None = None) -> "list[Sandbox]":
        """Start `n` sandboxes with its settings and all its files.

        A microVM's forks go on with its memory and processes too; no others do.
        If one fails to start, or has not after `timeout` seconds, all are stopped.
        """
        count = checks.integer("n", n, 0, api.MAX_CREATION_SANDBOXES)
        forks = await snapshot.fork(self._channel, count, checks.timeout_s(timeout))
        connections = self._channel.connections
        return [Sandbox(Channel(connections, info), info, at) for at, info in enumerate(forks)]

    async def set_network_rules(self, rules: Mapping[str, bool] | Iterable[str]) -> None:
        """Replace what it may reach. Connections that are no longer allowed are cut."""
        await self._guard(api.RuleChange(network=network_rules(rules)))

    async def set_file_rules(
        self,
        *,
        protect: checks.StrPath | Iterable[checks.StrPath] | None = None,
        hide: checks.StrPath | Iterable[checks.StrPath] | None = None,
    ) -> None:
        """Replace the paths that are unchangeable, or unreadable. What is None stays as it is.

        It raises `Conflict`, and changes nothing, if a process or a hard link could get past.
        """
        change = api.RuleChange(
            protect=None if protect is None else ruled_paths("protect", protect),
            hide=None if hide is None else ruled_paths("hide", hide),
        )
        await self._guard(change)

    async def address(self) -> str | None:
        """By which another sandbox's rule can name it. It has one once a rule allows something."""
        return (await self._guard(None)).address or None

    async def denials(self) -> Denials:
        """What it has tried and been refused. It can be asked after the sandbox has ended."""
        try:
            return (await self._guard(None)).denials
        except SandboxEnded:
            job_id, index = self._channel.task
            controller = self._channel.connections().controller
            detail = await controller.call(api.TASK, api.TaskRef(job_id=job_id, index=index))
            if not (over := [attempt for attempt in detail.attempts if attempt.ended_at]):
                raise
            return over[-1].denials

    async def history(self) -> list[calls.HistoryEntry]:
        """The commands that it was sent by any client, oldest first."""
        entries: list[calls.HistoryEntry] = []
        while True:
            call = calls.History(after=entries[-1].number if entries else 0)
            if not (page := await self._channel.call(call, list[calls.HistoryEntry])):
                return entries
            entries += page

    async def state(self) -> State:
        """Its task's state now. Asking does not wake it."""
        return (await self._channel.refresh()).state

    async def pause(self) -> None:
        """Freeze it, free its CPUs and what memory can be, and stop the clocks of its limits.

        The next command, file or HTTP call wakes it. Pausing one that is paused is harmless.
        """
        state, refusal = await self._steer("pause")
        if state in (State.PENDING, State.CONFIGURING):
            raise Conflict(f"sandbox {self.id} has not started: it is {state}")
        if refusal and state is not State.PAUSED:
            raise refusal

    async def resume(self) -> None:
        """Wake it. If it was preempted, or its CPUs are taken, this waits until there is room."""
        state, _ = await self._steer("resume")
        if state is State.PAUSED:
            await self._channel.do(calls.Stat(path=b"/"))  # Answered only once it runs.

    async def stop(self) -> None:
        """End it, and all that runs in it. Stopping one that has ended is harmless."""
        if await self._is_batch():
            raise Conflict(f"{self.id} is a batch task; cancel its job, or use dcancel")
        await self._channel.connections().tasks.stop(self._channel.task)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if not await self._is_batch():
            await self.stop()

    async def _steer(self, action: Action) -> tuple[State, Conflict | None]:
        """Its state afterwards, and a refusal, which may be about another in the same request."""
        refusal = None
        try:
            await self._channel.connections().tasks.steer(action, self._channel.task)
        except Conflict as error:
            refusal = error
        if (info := await self._channel.refresh()).state.is_final:
            raise ended(info)
        return info.state, refusal

    async def _input(self, *events: calls.InputEvent) -> None:
        for start in range(0, len(events), calls.MAX_INPUT_EVENTS):
            part = events[start : start + calls.MAX_INPUT_EVENTS]
            await self._channel.do(calls.Input(key=checks.key_or_random(None), events=part))

    async def _guard(self, change: api.RuleChange | None) -> api.Guarding:
        return await self._channel.call(calls.Guard(change=change), api.Guarding)

    async def _is_batch(self) -> bool:
        if self._may_be_batch:
            job = api.JobRef(job_id=self._channel.task[0])
            info = await self._channel.connections().controller.call(api.JOB, job)
            self._may_be_batch = not info.spec.interactive
        return self._may_be_batch

    async def _run(
        self, command: calls.Command, stdin: checks.Data | None, key: str | None
    ) -> CommandResult:
        content = b"" if stdin is None else checks.data("stdin", stdin)
        call = calls.Run(key=checks.key_or_random(key), command=command, stdin=content)
        return result_from(await launch(self._channel, call, calls.Result, keyed=key is not None))
