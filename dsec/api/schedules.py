"""Jobs that are submitted on a schedule."""

from datetime import datetime

from dsec.api.base import Id, Nothing, Report, Route
from dsec.api.jobs import Submission
from dsec.spec import Name, Record


class Scheduling(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Stores a submission, and submits it at each time that `cron` names, but not now."""

    # Five fields, or a word such as @daily, with `CRON_TZ=ZONE` before them if wanted.
    cron: Name
    # An IANA name, such as Europe/Paris. `dsec.cron.local_zone` gives the caller's.
    time_zone: Name = "UTC"
    # With `test_only` it is checked, and nothing is stored.
    submission: Submission


class ScheduleInfo(Report, frozen=True, kw_only=True):
    # None after `test_only`.
    schedule_id: int | None
    name: str
    user: str
    project: str
    cron: str
    time_zone: str
    task_count: int
    created_at: datetime
    next_run_at: datetime
    # Of the last job that it submitted.
    last_job_id: int | None = None
    last_run_at: datetime | None = None
    # Why the last firing submitted nothing. Empty if it submitted a job.
    error: str = ""


class ScheduleRef(Record, frozen=True, kw_only=True):
    schedule_id: Id


ADD_SCHEDULE = Route("POST", "/v1/schedules", Scheduling, ScheduleInfo)
# The caller's, or everyone's for an admin.
SCHEDULES = Route("GET", "/v1/schedules", Nothing, list[ScheduleInfo])
# The jobs that it has submitted go on.
REMOVE_SCHEDULE = Route("POST", "/v1/schedules/{schedule_id}/remove", ScheduleRef, Nothing)
