"""A user's terminal: a folder, an environment, and command lines that bash runs."""

import json
import os
import signal
import subprocess
from contextlib import nullcontext, suppress

from tests.support.waiting import scaled

_COMMAND_TIMEOUT_S = 120
# The tests may themselves run in a task, or beside a cluster that they must not touch.
_FOREIGN = ("DSEC_", "SLURM_", "SBATCH_", "DSUB_", "SQUEUE_", "PYTHONPATH")
_PASSED_ON = ("DSEC_VM_ACCEL", "DSEC_TEST_TIME_SCALE")
# These lead to the login session of the user who runs the tests.
_PERSONAL = ("XDG_", "DBUS_", "TMPDIR")


class Terminal:
    def __init__(self, folder, account, **variables):
        self.folder = folder
        self.account = account
        dropped = _FOREIGN if account.is_current else _FOREIGN + _PERSONAL
        self.env = {
            name: value
            for name, value in os.environ.items()
            if name in _PASSED_ON or not name.startswith(dropped)
        }
        if not account.is_current:
            self.env |= {"HOME": str(folder), "USER": account.name, "LOGNAME": account.name}
            self.env["PATH"] = "/usr/local/bin:/usr/bin:/bin"
        self.env["PATH"] = f"{account.commands}:{self.env['PATH']}"
        # No test reaches a public server, and loading the host's certificates slows each daemon.
        self.env |= {"SSL_CERT_FILE": os.devnull} | variables
        self.within = nullcontext
        self._started = []

    def write(self, name, content, mode=0o644):
        """Make a file in the folder, from text or bytes, and return its path."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(mode)
        os.chown(path, self.account.uid, self.account.gid)
        return path

    def start(self, command, *, env=None, cwd=None, **popen_arguments):
        """Start a line for bash, or a list of arguments. It is killed when the test ends."""
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        with self.within():
            process = subprocess.Popen(
                ["bash", "-c", command] if isinstance(command, str) else command,
                cwd=self.folder / (cwd or ""),
                env=self.env | (env or {}),
                start_new_session=True,
                **streams | {"text": True} | self.account.popen_arguments | popen_arguments,
            )
        self._started.append(process)
        return process

    def run(self, command, *, check=True, stdin=None, timeout_s=_COMMAND_TIMEOUT_S, **arguments):
        """Run a command to its end. Returns `returncode`, `stdout` and `stderr`."""
        __tracebackhide__ = True
        source = subprocess.DEVNULL if stdin is None else subprocess.PIPE
        process = self.start(command, stdin=source, **arguments)
        stdout, stderr = process.communicate(stdin, scaled(timeout_s))
        if check and process.returncode:
            raise AssertionError(f"`{command}` exited with {process.returncode}\n{stdout}{stderr}")
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def output(self, command, **arguments):
        __tracebackhide__ = True
        return self.run(command, **arguments).stdout

    def json(self, command, **arguments):
        __tracebackhide__ = True
        return json.loads(self.output(command, **arguments))

    def refused(self, command, **arguments):
        """Run a command that must fail without a traceback, and return its standard error."""
        __tracebackhide__ = True
        done = self.run(command, check=False, **arguments)
        assert done.returncode != 0, f"`{command}` succeeded\n{done.stdout}{done.stderr}"
        assert "Traceback" not in done.stderr, done.stderr
        return done.stderr

    def close(self):
        for process in self._started:
            with process:
                if process.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
