"""What a caller is told of things that retention has deleted."""

from dsec.errors import NotFound


def output_expired(task: str) -> NotFound:
    return NotFound(
        f"the output and collected files of task {task} have expired (retention.output_s);"
        " its state and result remain"
    )


def job_expired(job_id: int) -> NotFound:
    return NotFound(f"there is no job {job_id} any more: it has expired (retention.history_s)")
