"""A job as a node sees it: what is worked out once for all its tasks."""

import time
from functools import cached_property

import msgspec

from dsec.backends.interface import CALL_FOLDER, Surroundings
from dsec.dsecslurmd.admission import count_gres
from dsec.dsecslurmd.variables import job_variables
from dsec.link import DefineJob
from dsec.spec import Bind, Stack, is_gpu

# Neighbouring tasks mostly share a stack, or one of a few.
_MAX_VARIANTS = 16

# A trainer makes a job of each lone sandbox, and a new view of the host costs as much as the rest.
_STALE_HOST_S = 1


class Job:
    def __init__(
        self,
        definition: DefineJob,
        node_name: str,
        mirrors: dict[str, str],
        stack: Stack | None = None,
        known_since: float | None = None,
    ) -> None:
        self.stack = stack
        self._variants: list[Job] = []
        self.definition = definition
        self.spec = spec = definition.spec
        self.limits = definition.limits
        self.node_name = node_name
        # The variables that send tools to the site's mirrors.
        self.mirrors = mirrors if spec.network == "none" else {}
        self.reserves_memory = not (spec.interactive or spec.oversubscribe)
        self.reserves_cpus = self.reserves_memory or spec.latency_class == "ls"
        # GPUs are not counted but claimed, once an attempt has been admitted.
        self.gres = count_gres({name: n for name, n in spec.gres.items() if not is_gpu(name)})
        self.has_gpus = any(map(is_gpu, spec.gres))
        self.for_calls = spec.backend == "fncall"
        # Making such a sandbox changes nothing on the host, so it can be undone.
        is_contained = not (spec.output or spec.error or spec.binds or self.has_gpus)
        self.can_prepare = self.reserves_memory and is_contained and spec.backend == "container"
        # A full VM's stack holds a disk, and says nothing of the folders on that.
        stacks_folder = stack.workdir if stack and spec.backend != "vm" else "/"
        usual_folder = CALL_FOLDER if self.for_calls else stacks_folder
        self.workdir = spec.workdir or usual_folder
        writable = (
            () if spec.sealed else dict.fromkeys(filter(None, (spec.submit_dir, spec.workdir)))
        )
        self.surroundings = Surroundings(
            stack=stack,
            account=definition.account,
            binds=(*(Bind(source=path, target=path) for path in writable), *spec.binds),
            network=spec.network,
            kind=spec.backend,
            known_since=known_since
            or time.monotonic() - (_STALE_HOST_S if spec.interactive else 0),
        )

    def on(self, stack: Stack | None) -> "Job":
        """The same job, for its tasks that have this stack."""
        if stack is None:
            return self
        for variant in self._variants:
            if variant.stack == stack:
                return variant
        known_since = self.surroundings.known_since
        variant = Job(self.definition, self.node_name, self.mirrors, stack, known_since)
        self._variants = [variant, *self._variants[: _MAX_VARIANTS - 1]]
        return variant

    @cached_property
    def variables(self) -> dict[str, str]:
        mirrors = {name: text for name, text in self.mirrors.items() if name not in self.spec.env}
        return job_variables(self.definition, self.stack, self.node_name) | mirrors

    @cached_property
    def without_script(self) -> DefineJob:
        spec = msgspec.structs.replace(self.spec, script=b"")
        return msgspec.structs.replace(self.definition, spec=spec)
