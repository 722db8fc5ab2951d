"""The names of objects in the store. They are part of its format."""

from dsec.api import Stream
from dsec.ids import AttemptId


def output_key(attempt: AttemptId, stream: Stream) -> str:
    return f"{_prefix(attempt)}.{stream}"


def collected_key(attempt: AttemptId) -> str:
    return f"{_prefix(attempt)}.tar"


def _prefix(attempt: AttemptId) -> str:
    return f"jobs/{attempt.job_id}/{attempt.task_index}.{attempt.number}"
