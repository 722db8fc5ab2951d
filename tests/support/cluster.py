"""A terminal with a real cluster behind it, and the few things that most tests do there."""

import os
import signal
from contextlib import suppress

import msgspec

from dsec import api, pidfile
from dsec.errors import Unavailable
from libdsec.transport.blocking import Connection
from tests.support import leftovers
from tests.support.terminal import Terminal
from tests.support.waiting import DEFAULT_TIMEOUT_S, wait_until

CONTROLLER = "dsecctld"


class Cluster(Terminal):
    """`run`, `output`, `json`, `refused`, `start` and `write` come from `Terminal`."""

    def __init__(self, home, folder, account):
        super().__init__(folder, account, DSEC_HOME=str(home.path))
        self.home = home
        self.url = home.url
        self._cgroups = set()

    def call(self, route, request):
        """One request to the controller, from the user who runs the tests."""
        with Connection(self.url, token="", retry_s=0) as connection:
            return connection.call(route, request)

    def submit(self, arguments, **run_arguments):
        """Type `dsub ARGUMENTS`, and return the job's id."""
        __tracebackhide__ = True
        return int(self.output(f"dsub --parsable {arguments}", **run_arguments))

    def tasks(self, ids):
        """What `dacct --json` prints for a job or for some tasks, at a fraction of the cost."""
        found, cursor = [], ""
        while True:
            page = self.call(api.TASKS, api.TaskQuery(ids=(str(ids),), cursor=cursor))
            found += msgspec.to_builtins(page.tasks)
            if not (cursor := page.cursor):
                return found

    def states(self, ids):
        return [task["state"] for task in self.tasks(ids)]

    def wait(self, job, *, timeout_s=DEFAULT_TIMEOUT_S):
        """Wait until the job has ended, and return its tasks."""
        __tracebackhide__ = True

        def ended():
            with suppress(Unavailable):
                return self.call(api.PROGRESS, api.ProgressQuery(job_id=job, wait_s=1)).done

        try:
            wait_until(ended, timeout_s=timeout_s)
        except AssertionError:
            raise AssertionError(f"job {job} has not ended:\n{self.output('dq')}") from None
        return self.tasks(job)

    def wait_for_state(self, ids, state):
        """Wait until all of these tasks are in `state`."""
        __tracebackhide__ = True
        wait_until(lambda: set(self.states(ids)) == {state}, f"{ids} to be {state}")

    def finish(self, arguments, **run_arguments):
        """Submit one task and wait for it. Returns the task, with `stdout` and `stderr`."""
        __tracebackhide__ = True
        job = self.submit(arguments, **run_arguments)
        (task,) = self.wait(job)
        return task | {name: self.log(task, name) for name in ("stdout", "stderr")}

    def log(self, task, stream="stdout"):
        """What an ended task wrote."""
        data, offset = b"", 0
        while True:
            where = {"job_id": task["job_id"], "index": task["index"] or 0, "offset": offset}
            chunk = self.call(api.OUTPUT, api.OutputQuery(stream=stream, **where))
            data, offset = data + chunk.data, chunk.offset + len(chunk.data)
            if chunk.end or not chunk.data:
                return data.decode(errors="replace")

    def pid(self, daemon):
        """The pid of "dsecctld" or of a node such as "node1", or None if it is not running."""
        place = self.home if daemon == CONTROLLER else self.home.node(daemon)
        return pidfile.holder(place.pid_file)

    def kill(self, daemon, number=signal.SIGKILL):
        """End a daemon, and wait until it is gone. `up` brings it back."""
        self._note_cgroups()
        pid = self.pid(daemon)
        assert pid, f"{daemon} is not running"
        os.kill(pid, number)
        wait_until(lambda: self.pid(daemon) != pid, f"{daemon} to end")

    def up(self, flags=""):
        __tracebackhide__ = True
        done = self.run(f"dsec up {flags}")
        self._note_cgroups()
        return done

    def down(self, flags=""):
        __tracebackhide__ = True
        self._note_cgroups()
        return self.run(f"dsec down {flags}")

    def leftovers(self):
        """A line for each process, mount, cgroup and sandbox folder. Empty after `down`."""
        self._note_cgroups()
        return leftovers.leftovers(self.home, self._cgroups)

    def _note_cgroups(self):
        self._cgroups |= leftovers.recorded_cgroups(self.home)
