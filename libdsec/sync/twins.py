"""The blocking twins of the async classes. Do not edit: `scripts/generate_sync.py` writes it."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self, Unpack, cast

from dsec import api, calls
from dsec.spec import Denials
from dsec.stacks import Kind
from dsec.states import State
from dsec.units import GIB
from libdsec import checks
from libdsec.client import DSecClient as AsyncDSecClient
from libdsec.fncall.args import DSecFnCallArgs
from libdsec.job import Job as AsyncJob
from libdsec.run_args import (
    DSecContainerRunArgs,
    DSecMicroVMRunArgs,
    DSecVMRunArgs,
)
from libdsec.sandbox.command import CommandResult
from libdsec.sandbox.forward import Forward as AsyncForward
from libdsec.sandbox.process import Process as AsyncProcess
from libdsec.sandbox.sandbox import Sandbox as AsyncSandbox
from libdsec.sandbox.shell import Shell as AsyncShell
from libdsec.sandbox.snapshot import Snapshot
from libdsec.sandbox.web import HttpResponse
from libdsec.submission import SubmitOptions
from libdsec.sync import loop


class Job:
    """Comes from `DSecClient.submit` or `DSecClient.job`. Its waits outlast a restart."""

    def __init__(self, inner: AsyncJob) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return self._inner.__repr__()

    @property
    def id(self) -> int:
        return self._inner.id

    def progress(self) -> api.Progress:
        """How many tasks are in each state now."""
        return loop.run(self._inner.progress())

    def wait(self, timeout: float | None = None) -> api.Progress:
        """Return once every task has ended, however it ended.

        After `timeout` seconds this raises `TimeoutError`, and the job goes on.
        """
        return loop.run(self._inner.wait(timeout))

    def results(self, columns: Iterable[str] = ()) -> Generator[api.TaskInfo]:
        """Each task as it ends, from the first, with these `columns` of its manifest row."""
        return loop.iterate(self._inner.results(columns), loop.as_it_is)

    def tasks(
        self, states: Iterable[State] = (), columns: Iterable[str] = ()
    ) -> list[api.TaskInfo]:
        """The tasks as they are now, in order of index: all, or those in `states`."""
        return loop.run(self._inner.tasks(states, columns))

    def output(self, index: int | None = None, *, stderr: bool = False) -> bytes:
        """What a task's latest attempt has written so far. A job with no array needs no `index`.

        Past the cluster's limit on kept output, this is the head and the tail, joined.
        """
        return loop.run(self._inner.output(index, stderr=stderr))

    def cancel(self) -> int:
        """Cancel the unfinished tasks, and return how many. `wait()` returns once they are gone."""
        return loop.run(self._inner.cancel())


class Process:
    """Comes from `Sandbox.start`. As a context manager it is killed on exit."""

    def __init__(self, inner: AsyncProcess) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return self._inner.__repr__()

    @property
    def key(self) -> str:
        """`Sandbox.process` finds this process again by it."""
        return self._inner.key

    @property
    def stdout(self) -> Generator[bytes]:
        """Pieces of output as they come, from where the last loop over it stopped."""
        return loop.iterate(self._inner.stdout, loop.as_it_is)

    @property
    def stderr(self) -> Generator[bytes]:
        """Like `stdout`. With a terminal it is empty."""
        return loop.iterate(self._inner.stderr, loop.as_it_is)

    @property
    def dropped_bytes(self) -> int:
        """How much the streams have skipped so far, because it was no longer kept."""
        return self._inner.dropped_bytes

    def write(self, data: checks.Data) -> None:
        """Send input, waiting while the process is behind. Text is sent as UTF-8."""
        loop.run(self._inner.write(data))

    def close_stdin(self) -> None:
        """The process sees the end of its input."""
        loop.run(self._inner.close_stdin())

    def signal(self, number: int) -> None:
        """Send a signal, such as `signal.SIGINT`, to its process group."""
        loop.run(self._inner.signal(number))

    def resize(self, rows: int, columns: int) -> None:
        """Change the size of its terminal."""
        loop.run(self._inner.resize(rows, columns))

    def kill(self) -> None:
        """Kill it and all that it started, and return once they are gone."""
        loop.run(self._inner.kill())

    def wait(self, timeout: float | None = None) -> CommandResult:
        """Its result. After `timeout` seconds this raises `TimeoutError`, and it goes on.

        Time in which the sandbox is paused does not count.
        """
        return loop.run(self._inner.wait(timeout))

    def __enter__(self) -> Self:
        loop.run(self._inner.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        loop.run(self._inner.__aexit__(*_))


class Forward:
    """Comes from `Sandbox.forward`. As a context manager it is closed on exit."""

    def __init__(self, inner: AsyncForward) -> None:
        self._inner = inner

    @property
    def port(self) -> int:
        """On this machine's loopback, where any of its users can connect."""
        return self._inner.port

    def close(self) -> None:
        """Stop listening, and cut the connections."""
        loop.run(self._inner.close())

    def __enter__(self) -> Self:
        loop.run(self._inner.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        loop.run(self._inner.__aexit__(*_))


class Shell:
    """Comes from `Sandbox.open_shell`. It keeps its folder, variables and functions."""

    def __init__(self, inner: AsyncShell) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return self._inner.__repr__()

    @property
    def key(self) -> str:
        """`open_shell(key=...)` finds this shell again by it."""
        return self._inner.key

    def run(
        self, cmd: str, timeout: float | None = None, *, key: str | None = None
    ) -> CommandResult:
        """Run `cmd` after those sent before it. Raises `Conflict` once the shell has exited."""
        return loop.run(self._inner.run(cmd, timeout, key=key))

    def close(self) -> None:
        """Kill the shell and all that it started. Closing twice is harmless."""
        loop.run(self._inner.close())

    def __enter__(self) -> Self:
        loop.run(self._inner.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        loop.run(self._inner.__aexit__(*_))


class Sandbox:
    """Comes from a `DSecClient`. As a context manager it is stopped on exit."""

    def __init__(self, inner: AsyncSandbox) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return self._inner.__repr__()

    @property
    def id(self) -> str:
        """Its task's id, as `dq` shows it and `DSecClient.attach` takes it."""
        return self._inner.id

    @property
    def index(self) -> int:
        """Its place in the request. For one that was attached or listed, its index in its job."""
        return self._inner.index

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def labels(self) -> dict[str, str]:
        return self._inner.labels

    def run_shell(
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
        return loop.run(
            self._inner.run_shell(cmd, timeout, cwd=cwd, env=env, user=user, stdin=stdin, key=key)
        )

    def exec(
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
        return loop.run(
            self._inner.exec(argv, timeout, cwd=cwd, env=env, user=user, stdin=stdin, key=key)
        )

    def open_shell(
        self,
        *,
        cwd: checks.StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        key: str | None = None,
    ) -> Shell:
        """Start a shell that keeps its state. The same `key` again returns the same one."""
        return Shell(loop.run(self._inner.open_shell(cwd=cwd, env=env, user=user, key=key)))

    def start(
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
        return Process(
            loop.run(
                self._inner.start(
                    cmd, timeout, cwd=cwd, env=env, user=user, terminal=terminal, key=key
                )
            )
        )

    def process(self, key: str) -> Process:
        """The command that was started with `key`. The empty key is a batch task's script."""
        return Process(self._inner.process(key))

    def read_file(self, path: checks.StrPath, *, max_bytes: int = GIB) -> bytes:
        """A regular file's bytes. One larger than `max_bytes` raises `LimitExceeded`."""
        return loop.run(self._inner.read_file(path, max_bytes=max_bytes))

    def write_file(
        self, path: checks.StrPath, data: checks.Data, *, mode: int | None = None
    ) -> None:
        """Write a file, making its folders. Text is written as UTF-8."""
        loop.run(self._inner.write_file(path, data, mode=mode))

    def upload(self, src: checks.StrPath, dst: checks.StrPath) -> None:
        """Copy a local file or folder in, as `cp -r` does, with modes, times, owners and links.

        If `dst` is a folder or ends in `/` the copy goes into it, and else it becomes `dst`.
        A `src` that ends in `/.` means what that folder holds.
        """
        loop.run(self._inner.upload(src, dst))

    def download(
        self,
        src: checks.StrPath,
        dst: checks.StrPath,
        *,
        max_bytes: int = 4 * GIB,
        max_entries: int = 100000,
    ) -> None:
        """Copy a file or folder out, to a `dst` as for `upload`. Nothing is written outside it.

        Past either limit it raises `LimitExceeded`. Files that were whole by then stay.
        """
        loop.run(self._inner.download(src, dst, max_bytes=max_bytes, max_entries=max_entries))

    def http(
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
        return loop.run(
            self._inner.http(
                port,
                method,
                path,
                params=params,
                headers=headers,
                body=body,
                json=json,
                timeout=timeout,
                key=key,
            )
        )

    def forward(self, port: int, local_port: int = 0) -> Forward:
        """Carry TCP from a port on this machine's loopback, by default any, to one inside."""
        return Forward(loop.run(self._inner.forward(port, local_port)))

    def screenshot(self) -> bytes:
        """A full VM's screen, as a PNG."""
        return loop.run(self._inner.screenshot())

    def type_text(self, text: str) -> None:
        """Type on a full VM's keyboard, which has the American layout. A newline is Enter."""
        loop.run(self._inner.type_text(text))

    def press(self, *chords: str) -> None:
        """Press keys, one after the other: each is like "enter", "f2" or "ctrl+alt+t"."""
        loop.run(self._inner.press(*chords))

    def move_mouse(self, x: int, y: int) -> None:
        """To a pixel of the screenshot, counted from its top left."""
        loop.run(self._inner.move_mouse(x, y))

    def click(self, x: int, y: int, *, button: str = "left", count: int = 1) -> None:
        """With the "left", "middle" or "right" button."""
        loop.run(self._inner.click(x, y, button=button, count=count))

    def drag(self, start: tuple[int, int], end: tuple[int, int]) -> None:
        """With the left button held."""
        loop.run(self._inner.drag(start, end))

    def scroll(self, steps: int) -> None:
        """Turn the wheel: down, or with a negative number up."""
        loop.run(self._inner.scroll(steps))

    def pack_diff(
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
        return loop.run(self._inner.pack_diff(name, kind=kind, exclude=exclude, keep_all=keep_all))

    def fork(self, n: int, timeout: float | None = None) -> "list[Sandbox]":
        """Start `n` sandboxes with its settings and all its files.

        A microVM's forks go on with its memory and processes too; no others do.
        If one fails to start, or has not after `timeout` seconds, all are stopped.
        """
        return [Sandbox(each) for each in loop.run(self._inner.fork(n, timeout))]

    def set_network_rules(self, rules: Mapping[str, bool] | Iterable[str]) -> None:
        """Replace what it may reach. Connections that are no longer allowed are cut."""
        loop.run(self._inner.set_network_rules(rules))

    def set_file_rules(
        self,
        *,
        protect: checks.StrPath | Iterable[checks.StrPath] | None = None,
        hide: checks.StrPath | Iterable[checks.StrPath] | None = None,
    ) -> None:
        """Replace the paths that are unchangeable, or unreadable. What is None stays as it is.

        It raises `Conflict`, and changes nothing, if a process or a hard link could get past.
        """
        loop.run(self._inner.set_file_rules(protect=protect, hide=hide))

    def address(self) -> str | None:
        """By which another sandbox's rule can name it. It has one once a rule allows something."""
        return loop.run(self._inner.address())

    def denials(self) -> Denials:
        """What it has tried and been refused. It can be asked after the sandbox has ended."""
        return loop.run(self._inner.denials())

    def history(self) -> list[calls.HistoryEntry]:
        """The commands that it was sent by any client, oldest first."""
        return loop.run(self._inner.history())

    def state(self) -> State:
        """Its task's state now. Asking does not wake it."""
        return loop.run(self._inner.state())

    def pause(self) -> None:
        """Freeze it, free its CPUs and what memory can be, and stop the clocks of its limits.

        The next command, file or HTTP call wakes it. Pausing one that is paused is harmless.
        """
        loop.run(self._inner.pause())

    def resume(self) -> None:
        """Wake it. If it was preempted, or its CPUs are taken, this waits until there is room."""
        loop.run(self._inner.resume())

    def stop(self) -> None:
        """End it, and all that runs in it. Stopping one that has ended is harmless."""
        loop.run(self._inner.stop())

    def __enter__(self) -> Self:
        loop.run(self._inner.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        loop.run(self._inner.__aexit__(*_))


class DSecClient:
    """A client of the cluster at `url`; by default, of the one that the commands would use.

    Use it as a context manager, or between `open()` and `close()`.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._inner = AsyncDSecClient(url, token)

    @property
    def url(self) -> str:
        return self._inner.url

    def open(self) -> None:
        """Connect, or raise `Unavailable` if no cluster is there."""
        loop.run(self._inner.open())

    def close(self) -> None:
        """Disconnect. Jobs and sandboxes go on; those still being created are withdrawn."""
        loop.run(self._inner.close())

    def __enter__(self) -> Self:
        loop.run(self._inner.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        loop.run(self._inner.__aexit__(*_))

    def run_container(
        self,
        args: DSecContainerRunArgs | None = None,
        timeout: float | None = None,
        *,
        key: str | None = None,
    ) -> Sandbox:
        """Wait in the queue for a sandbox. The same `key` again returns the same one.

        After `timeout` seconds this raises `StartTimeout`. That, or a cancel, withdraws the task.
        """
        return Sandbox(loop.run(self._inner.run_container(args, timeout, key=key)))

    def run_microvm(
        self,
        args: DSecMicroVMRunArgs | None = None,
        timeout: float | None = None,
        *,
        key: str | None = None,
    ) -> Sandbox:
        """As `run_container`, for a microVM. `run_containers` takes these args too."""
        return Sandbox(loop.run(self._inner.run_microvm(args, timeout, key=key)))

    def run_vm(
        self, args: DSecVMRunArgs, timeout: float | None = None, *, key: str | None = None
    ) -> Sandbox:
        """As `run_container`, for a full VM. `run_containers` takes these args too."""
        return Sandbox(loop.run(self._inner.run_vm(args, timeout, key=key)))

    def run_containers(
        self,
        args: DSecContainerRunArgs | Iterable[DSecContainerRunArgs] | None = None,
        count: int | None = None,
        *,
        timeout: float | None = None,
        key: str | None = None,
        group_size: int = 1,
    ) -> Generator[Sandbox]:
        """One array job, of `count` like sandboxes or of one for each of `args`.

        Yields each as it becomes ready. If one fails to start, that is raised after the rest have
        come. Those not yet yielded are withdrawn when the loop is left or `timeout` runs out.
        Each sandbox has the key `KEY/INDEX`. Each run of `group_size` starts whole or not at all,
        and is yielded in a row.
        """
        return loop.iterate(
            self._inner.run_containers(
                args, count, timeout=timeout, key=key, group_size=group_size
            ),
            Sandbox,
        )

    def call(self, args: DSecFnCallArgs) -> CommandResult:
        """Run a short program in a clean worker of a pool, which grows and shrinks by itself.

        Nothing of it is kept or recorded. If its worker is lost, it runs again in another.
        """
        return loop.run(self._inner.call(args))

    def call_many(self, args: DSecFnCallArgs, inputs: Iterable[checks.Data]) -> list[CommandResult]:
        """Compile once, and `call` with each of `inputs` as its standard input.

        The results are in their order. If the code does not compile, each says so.
        """
        return loop.run(self._inner.call_many(args, inputs))

    def attach(self, id: str | int, timeout: float | None = None) -> Sandbox:  # noqa: A002
        """The sandbox of an interactive or a batch task, waiting for it if it is still queued.

        Raises `SandboxEnded` if it has ended. After `timeout` seconds this raises `StartTimeout`,
        and the task stays queued. Attaching does not wake one that is paused.
        """
        return Sandbox(loop.run(self._inner.attach(id, timeout)))

    def list_sandboxes(
        self, name: str | None = None, labels: Mapping[str, str] | None = None
    ) -> list[Sandbox]:
        """The interactive tasks that have not ended, with this name and all of these labels.

        A call to one that still waits in the queue waits with it.
        """
        return [Sandbox(each) for each in loop.run(self._inner.list_sandboxes(name, labels))]

    def stop(
        self,
        *sandboxes: Sandbox | str | Iterable[Sandbox | str],
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> int:
        """Stop the interactive tasks that match all that is given, and return how many.

        Takes sandboxes and ids, alone or in lists. With nothing to match by, it refuses.
        """
        return loop.run(self._inner.stop(*cast(Any, sandboxes), name=name, labels=labels))

    def pause(
        self,
        *sandboxes: Sandbox | str | Iterable[Sandbox | str],
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> int:
        """Pause the started tasks that match, as for `stop`, and return how many are now paused.

        Batch tasks match too. On return they are frozen.
        """
        return loop.run(self._inner.pause(*cast(Any, sandboxes), name=name, labels=labels))

    def resume(
        self,
        *sandboxes: Sandbox | str | Iterable[Sandbox | str],
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> int:
        """Wake the started tasks that match, as for `pause`, and return how many now run.

        Those that were preempted are left to the scheduler; one named alone raises `Conflict`.
        """
        return loop.run(self._inner.resume(*cast(Any, sandboxes), name=name, labels=labels))

    def submit(
        self,
        script: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        **options: Unpack[SubmitOptions],
    ) -> Job:
        """Queue a job as `dsub` does. On return it is on the controller's disk."""
        return Job(loop.run(self._inner.submit(script, args, **options)))

    def check(
        self,
        script: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        **options: Unpack[SubmitOptions],
    ) -> int:
        """`dsub --test-only`: raise what `submit` would, or return the number of tasks."""
        return loop.run(self._inner.check(script, args, **options))

    def schedule(
        self,
        script: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        **options: Unpack[SubmitOptions],
    ) -> api.ScheduleInfo:
        """`dsub --cron`: have the cluster submit the job at each time that `cron` names."""
        return loop.run(self._inner.schedule(script, args, **options))

    def list_schedules(self) -> list[api.ScheduleInfo]:
        return loop.run(self._inner.list_schedules())

    def remove_schedule(self, id: int) -> None:  # noqa: A002
        """The jobs that it has submitted go on."""
        loop.run(self._inner.remove_schedule(id))

    def job(self, id: int | str) -> Job:  # noqa: A002
        """The job with this id, whoever submitted it. It is not looked up until it is used."""
        return Job(self._inner.job(id))
