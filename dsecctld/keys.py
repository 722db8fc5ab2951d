"""Finds the interactive tasks that a caller's keys name. Each project has keys of its own."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from sqlalchemy import Connection, bindparam, select

from dsec.api import Creation
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.db.tables import IS_FINAL_ATTEMPT, attempts, sandbox_keys, tasks
from dsec.dsecctld.identity import Principal
from dsec.dsecctld.projects.tree import Projects
from dsec.errors import DSecError
from dsec.states import State

# A project, and the caller's text.
Key = tuple[str, str]

# A key is taken unless its task has ended without a start.
_TAKEN = (
    select(sandbox_keys.c.key, sandbox_keys.c.task_id)
    .select_from(sandbox_keys)
    .outerjoin(
        tasks,
        (tasks.c.job_id == sandbox_keys.c.job_id)
        & (tasks.c.task_index == sandbox_keys.c.task_index),
    )
    .outerjoin(attempts, IS_FINAL_ATTEMPT)
    .where(
        sandbox_keys.c.user_name == bindparam("user"),
        sandbox_keys.c.project == bindparam("project"),
        sandbox_keys.c.key.in_(bindparam("keys", expanding=True)),
        tasks.c.state.is_(None)
        | (tasks.c.state == State.PENDING.value)
        | attempts.c.started_at.is_not(None),
    )
)


def keys_of(projects: Projects, principal: Principal, request: Creation) -> list[Key | None]:
    """For each sandbox. None where it has no key, or its project is not the caller's to use."""

    @cache
    def chosen(name: str | None) -> str | None:
        try:
            return projects.choose(principal, name)
        except DSecError:
            return None

    return [
        (project, principal.own_key(wanted.key))
        if wanted.key and (project := chosen(request.specs[wanted.spec].project))
        else None
        for wanted in request.sandboxes
    ]


def find_taken(user: str, keys: Iterable[Key | None], connection: Connection) -> dict[Key, str]:
    """The ids of their tasks."""
    by_project = defaultdict(set)
    for project, text in filter(None, keys):
        by_project[project].add(text)
    return {
        (project, text): task_id
        for project, texts in by_project.items()
        for chunk in chunks(texts)
        for text, task_id in connection.execute(
            _TAKEN, {"user": user, "project": project, "keys": chunk}
        )
    }
