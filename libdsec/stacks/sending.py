"""Readies a submission for the cluster: its folders are uploaded, and its logins added."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from dsec.api import Submission
from dsec.spec import InteractiveSpec, JobSpec, Row
from dsec.stacks import FOLDER_PREFIX
from libdsec.stacks.logins import find_logins, registries_of
from libdsec.stacks.uploads import Report, Warn, upload_folder
from libdsec.transport.blocking import Connection

Stacked = TypeVar("Stacked", JobSpec, InteractiveSpec, Row)


def send_stacks(
    connection: Connection, submission: Submission, report: Report, warn: Warn
) -> Submission:
    spec, rows = submission.spec, submission.rows
    logins = find_logins(registries_of([spec.image, *(row.image for row in rows)]), warn)
    if folders := folders_of([spec, *rows]):
        digests = {
            folder: upload_folder(connection, spec.project, folder, report, warn)
            for folder in folders
        }
        spec, rows = with_uploads(spec, digests), [with_uploads(row, digests) for row in rows]
    return replace(submission, spec=spec, rows=rows, credentials=logins)


def folders_of(specs: Iterable[JobSpec | InteractiveSpec | Row]) -> list[str]:
    parts = (part for spec in specs for part in (spec.workspace, *(spec.toolkits or ())))
    return [part for part in dict.fromkeys(parts) if part and part.startswith("/")]


def with_uploads(spec: Stacked, digests: Mapping[str, str]) -> Stacked:
    """`digests` has the upload of each folder."""

    def named(part: str) -> str:
        return FOLDER_PREFIX + digests[part] if part in digests else part

    return replace(
        spec,
        workspace=spec.workspace and named(spec.workspace),
        toolkits=spec.toolkits and tuple(map(named, spec.toolkits)),
    )
