"""Expands Slurm's patterns in the names of output files."""

import re

from dsec.backends.interface import OutputFiles
from dsec.dsecslurmd.job import Job
from dsec.ids import task_id

_PATTERN = re.compile(r"%(\d*)([%AaJjNnstux])")
# Slurm pads to at most this width.
_MAX_WIDTH = 10


def output_files(job: Job, index: int) -> OutputFiles:
    spec = job.spec
    if not (spec.output or spec.error):
        return OutputFiles()
    job_id = job.definition.job_id
    own_id = job_id if spec.array is None else task_id(job_id, index)
    values: dict[str, int | str] = {
        "A": job_id,
        "a": index,
        "J": own_id,
        "j": own_id,
        "n": 0,
        "t": 0,
        "%": "%",
        "s": "batch",
        "N": job.node_name,
        # A name is text: it can't lead the file into another folder.
        "u": _one_component(job.definition.user),
        "x": _one_component(spec.name),
    }

    def fill(match: re.Match[str]) -> str:
        value, width = values[match[2]], min(int(match[1][:9] or 0), _MAX_WIDTH)
        return str(value).zfill(width) if isinstance(value, int) else value

    def expand(pattern: str | None) -> str | None:
        return None if pattern in (None, "/dev/null") else _PATTERN.sub(fill, pattern or "")

    return OutputFiles(expand(spec.output), expand(spec.error or spec.output), spec.append_output)


def _one_component(text: str) -> str:
    return "_" * len(text) if text in (".", "..") else re.sub(r"[/\x00-\x1f\x7f]", "_", text)
