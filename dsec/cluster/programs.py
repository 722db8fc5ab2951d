"""Runs the daemons as programs: starts one detached, stops some, or runs a one-off mode."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from dsec import pidfile
from dsec.cluster.systemd import in_own_scope
from dsec.errors import DSecError
from dsec.home import Home

# For a daemon to finish its writes after SIGTERM, and for the kernel to end it after SIGKILL.
_STOP_TIMEOUT_S = 30
# For a node to try, or to remove, real sandboxes on a machine that is under load.
_ONE_OFF_TIMEOUT_S = 300
_POLL_S = 0.02


class Daemon:
    """A daemon that this process started. It shares no terminal, session or pipe with it."""

    def __init__(self, home: Home, name: str, command: list[str], pid_file: Path) -> None:
        self.name = name
        self._pid_file = pid_file
        self._stderr = home.logs / f"{name}.stderr"
        with self._stderr.open("ab") as stderr:
            self._stderr_offset = stderr.tell()
            self._process = subprocess.Popen(
                in_own_scope(command, f"DSec {name}"),
                stdin=subprocess.DEVNULL,
                stdout=stderr,
                stderr=stderr,
                cwd="/",
                umask=0o022,
                start_new_session=True,
            )
        # A caller that lives on, such as a trainer, must not collect zombies.
        self._reaper = threading.Thread(target=self._process.wait, daemon=True)
        self._reaper.start()

    def check(self) -> None:
        """Raise with the daemon's own reason if it has ended, and no other runs in its place."""
        if self._reaper.is_alive() or pidfile.holder(self._pid_file):
            return
        said = self._stderr.read_bytes()[self._stderr_offset :]
        reason = _last_line(said, self._process.returncode)
        raise DSecError(f"{self.name} did not start: {reason} (see {self._stderr})")

    def wait_until_findable(self) -> None:
        """`dsec down` finds it by its pid file, so one that never takes that is stopped."""
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while self._reaper.is_alive() and not pidfile.holder(self._pid_file):
            if time.monotonic() > deadline:
                self.stop()
                return
            self._reaper.join(_POLL_S)

    def stop(self) -> None:
        for end in (self._process.terminate, self._process.kill):
            end()
            self._reaper.join(_STOP_TIMEOUT_S)


def start_controller(home: Home) -> Daemon:
    command = _command("dsecctld", "--home", str(home.path))
    return Daemon(home, "dsecctld", command, home.pid_file)


def start_node(home: Home, name: str, flags: list[str]) -> Daemon:
    command = _command("dsecslurmd", "--home", str(home.path), "--name", name, *flags)
    return Daemon(home, name, command, home.node(name).pid_file)


def wipe_node(home: Home, name: str) -> None:
    """Kill a stopped node's sandboxes, and remove their files, its unpacked layers and cgroups."""
    command = _command("dsecslurmd", "--home", str(home.path), "--name", name, "--wipe")
    _run_once(command, f"removing the sandboxes of {name}")


def probe_node(home: Home) -> bytes:
    """What a node finds when it is started as `start_node` starts it, in JSON."""
    command = _command("dsecslurmd", "--probe", "--home", str(home.path))
    return _run_once(in_own_scope(command, "DSec probe"), "probing this host")


def stop_holders(pid_files: Iterable[Path]) -> None:
    """Stop the daemons that hold these files, all at once, and return when they are gone."""
    with ExitStack() as stack:
        alive = {}
        for path in pid_files:
            if (pid := pidfile.holder(path)) is None:
                continue
            with suppress(ProcessLookupError):
                descriptor = os.pidfd_open(pid)
                stack.callback(os.close, descriptor)
                # The pid may have gone to another process before it was opened.
                if pidfile.holder(path) == pid:
                    alive[descriptor] = pid
        for numbers in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
            for descriptor in alive:
                with suppress(ProcessLookupError):
                    for number in numbers:
                        signal.pidfd_send_signal(descriptor, number)
            deadline = time.monotonic() + _STOP_TIMEOUT_S
            alive = {fd: pid for fd, pid in alive.items() if not _ends_by(fd, deadline)}
        if alive:
            raise DSecError(f"pid {min(alive.values())} is stuck in the kernel, and can't be ended")


def _ends_by(pidfd: int, deadline: float) -> bool:
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    return bool(poller.poll(max(0, deadline - time.monotonic()) * 1000))


def _command(daemon: str, *arguments: str) -> list[str]:
    # With -P, no file in the working folder can take the place of a module.
    return [sys.executable, "-P", "-m", f"dsec.{daemon}.main", *arguments]


def _run_once(command: list[str], purpose: str) -> bytes:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd="/",
            umask=0o022,
            timeout=_ONE_OFF_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise DSecError(f"{purpose} took more than {_ONE_OFF_TIMEOUT_S} seconds") from None
    if done.returncode:
        raise DSecError(f"{purpose} failed: {_last_line(done.stderr, done.returncode)}")
    return done.stdout


def _last_line(said: bytes, exit_code: int) -> str:
    if lines := said.decode(errors="replace").strip().splitlines():
        return lines[-1]
    return f"killed by signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
