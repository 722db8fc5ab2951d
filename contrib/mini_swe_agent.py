"""An environment class for mini-swe-agent, in which each of its commands runs in one sandbox."""

import atexit
import os
import threading
import weakref
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from minisweagent.exceptions import Submitted

from libdsec import DSecContainerRunArgs, DSecError
from libdsec.sync import DSecClient, Sandbox

_FINISHED = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
# The agent is shown one stream, in the order that it was written.
_MERGED = ("/bin/sh", "-c", 'exec "$@" 2>&1', "sh")
# For an agent that was killed, and could not stop its sandbox.
_IDLE_STOP_S = 2 * 3600


@dataclass(kw_only=True)
class DSecEnvironmentConfig:
    """But for the last, these mean what they do for the Docker environment."""

    image: str = "host"
    cwd: str = ""
    env: dict[str, str] = field(default_factory=dict)
    forward_env: list[str] = field(default_factory=list)
    timeout: float = 30
    interpreter: list[str] = field(default_factory=lambda: ["bash", "-lc"])
    # More fields of `DSecContainerRunArgs`.
    sandbox: dict[str, Any] = field(default_factory=dict)


class DSecEnvironment:
    """A failure of the platform is raised, and never shown to the model as its command's."""

    def __init__(self, **settings: Any) -> None:
        self.config = config = DSecEnvironmentConfig(**settings)
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        fields: dict[str, Any] = {
            "container_image": config.image,
            "workdir": config.cwd or None,
            "env": forwarded | {name: str(value) for name, value in config.env.items()},
            "name": "mini-swe-agent",
            "ttl_running_stop": _IDLE_STOP_S,
        }
        client = DSecClient()
        client.open()
        try:
            self.sandbox = client.run_container(DSecContainerRunArgs(**fields | config.sandbox))
        except BaseException:
            client.close()
            raise
        # mini-swe-agent's runners leave the cleaning up to the garbage collector.
        self._stopping = weakref.finalize(self, _stop_aside, client, self.sandbox)
        atexit.register(self._stopping)  # Before the blocking client's own loop ends.

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        command, timeout = action.get("command", ""), timeout or self.config.timeout
        if "\0" in command:
            return _failure("", "ValueError", "the command holds a NUL")
        argv = [*_MERGED, *self.config.interpreter, command]
        result = self.sandbox.exec(argv, timeout, cwd=cwd or None)
        output = result.stdout + result.stderr
        if result.timed_out:
            return _failure(output, "TimeoutExpired", f"it timed out after {timeout} seconds")
        first_line, _, submission = output.lstrip().partition("\n")
        if result.exit_code == 0 and first_line.strip() == _FINISHED:
            if result.truncated:
                return _failure("", "ValueError", "the submission is longer than the cluster keeps")
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return {"output": output, "returncode": result.exit_code, "exception_info": ""}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        """The kernel is taken to be like this machine's, but it is always Linux."""
        host = os.uname()
        system = {"release": host.release, "version": host.version, "machine": host.machine}
        return asdict(self.config) | system | {"system": "Linux", "node": self.sandbox.id} | more

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        return {"info": {"config": {"environment": asdict(self.config), "environment_type": kind}}}

    def cleanup(self) -> None:
        self._stopping()


def _failure(output: str, kind: str, cause: str) -> dict[str, Any]:
    return {
        "output": output,
        "returncode": -1,
        "exception_info": f"The command could not be completed: {cause}",
        "extra": {"exception_type": kind, "exception": cause},
    }


def _stop_aside(client: DSecClient, sandbox: Sandbox) -> None:
    def stop() -> None:
        with suppress(DSecError):  # If the controller is away, the idle timeout ends it.
            sandbox.stop()
        client.close()

    # The collector may run in the client's own thread, which can't wait for itself.
    if threading.current_thread().daemon:
        threading.Thread(target=stop, daemon=False).start()
    else:
        stop()
