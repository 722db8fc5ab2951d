"""What a caller is told of things that retention has deleted."""

from dsec.dsecctld.controller import Controller
from dsec.errors import NotFound


def output_expired(task: str) -> NotFound:
    return NotFound(
        f"the output and collected files of task {task} have expired (retention.output_s);"
        " its state and result remain"
    )


def no_such_job(ctl: Controller, job_id: int) -> NotFound:
    if ctl.config.retention.history_s and 0 < job_id <= ctl.last_job_id:
        return NotFound(f"there is no job {job_id} any more: it has expired (retention.history_s)")
    return NotFound(f"there is no job {job_id}")
