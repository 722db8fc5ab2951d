"""A job as a node sees it: what is worked out once for all its tasks."""

import time
from functools import cached_property

import msgspec

from dsec.backends.interface import Surroundings
from dsec.dsecslurmd.variables import job_variables
from dsec.link import DefineJob
from dsec.spec import Bind

# A trainer makes a job of each lone sandbox, and a new view of the host costs as much as the rest.
_STALE_HOST_S = 1


class Job:
    def __init__(self, definition: DefineJob, node_name: str) -> None:
        self.definition = definition
        self.spec = spec = definition.spec
        self.limits = definition.limits
        self.node_name = node_name
        self.reserves_nothing = spec.interactive or spec.oversubscribe
        # Making such a sandbox changes nothing on the host, so it can be undone.
        self.can_prepare = not (self.reserves_nothing or spec.output or spec.error or spec.binds)
        self.workdir = spec.workdir or (definition.stack.workdir if definition.stack else "/")
        writable = (
            () if spec.sealed else dict.fromkeys(filter(None, (spec.submit_dir, spec.workdir)))
        )
        self.surroundings = Surroundings(
            stack=definition.stack,
            account=definition.account,
            binds=(*(Bind(source=path, target=path) for path in writable), *spec.binds),
            network=spec.network,
            known_since=time.monotonic() - (_STALE_HOST_S if spec.interactive else 0),
        )

    @cached_property
    def variables(self) -> dict[str, str]:
        return job_variables(self.definition, self.node_name)

    @cached_property
    def without_script(self) -> DefineJob:
        spec = msgspec.structs.replace(self.spec, script=b"")
        return msgspec.structs.replace(self.definition, spec=spec)
