"""What nodes need to start the newest interactive jobs, so that sending it takes no read."""

from typing import NamedTuple

from dsec.link import DefineJob
from dsec.spec import InteractiveSpec, Stack
from dsec.units import KIB

# Together these bound it to 16 MiB of specs.
_JOBS = 256
_JOB_BYTES = 64 * KIB


class Recent(NamedTuple):
    definition: DefineJob
    # By variant.
    specs: list[InteractiveSpec]
    # By number.
    stacks: list[Stack]


def remember(recent: dict[int, Recent], job: Recent, size_bytes: int) -> None:
    if size_bytes <= _JOB_BYTES:
        if len(recent) == _JOBS:
            del recent[next(iter(recent))]
        recent[job.definition.job_id] = job
