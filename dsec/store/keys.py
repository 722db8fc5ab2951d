"""The names of objects in the store. They are part of its format."""

import hashlib
import re

from dsec.api import Stream
from dsec.errors import InvalidRequest
from dsec.ids import AttemptId

CHUNKS, LAYERS, MEMOS, UPLOADS = "chunks", "layers", "memos", "uploads"
TRACES, DAMAGED, DRAFTS, JOBS = "traces", "damaged", "drafts", "jobs"
CLAIMS, NOTICES, OWNERS = "claims", "notices", "owners"
AREAS = (CHUNKS, LAYERS, MEMOS, UPLOADS, TRACES, DAMAGED, DRAFTS, JOBS, CLAIMS, NOTICES, OWNERS)
MARK, CLOCK = "dsec-store", "dsec-clock"

_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def content_key(area: str, digest: str) -> str:
    if not (match := _DIGEST.fullmatch(digest)):
        raise InvalidRequest(f"{digest[:100]!r} is not a SHA-256 digest")
    return f"{area}/{match[1][:2]}/{match[1]}"


def digest_in(key: str) -> str | None:
    """The digest that a content key was made from. None for any other key."""
    digest = f"sha256:{key.rpartition('/')[2]}"
    return digest if _DIGEST.fullmatch(digest) else None


def output_key(attempt: AttemptId, stream: Stream) -> str:
    return f"{_prefix(attempt)}.{stream}"


def collected_key(attempt: AttemptId) -> str:
    return f"{_prefix(attempt)}.tar"


def job_area(job_id: int) -> str:
    """Holds all of the job's output and collected files."""
    return f"{JOBS}/{job_id}"


def _prefix(attempt: AttemptId) -> str:
    return f"{job_area(attempt.job_id)}/{attempt.task_index}.{attempt.number}"
