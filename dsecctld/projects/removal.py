"""Removes a project with its members, tokens, names and schedules. Its jobs' history stays."""

import logging

from sqlalchemy import Connection, func, select

from dsec.api import MAX_WAIT_S, Nothing, ProjectRemoval
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db import tables
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller, check_still_valid
from dsec.dsecctld.projects.editing import check_governs
from dsec.dsecctld.projects.scheduling import tell_scheduler
from dsec.dsecctld.projects.vacating import vacated
from dsec.dsecctld.steer import wait_until_over
from dsec.dsecctld.timers.schedules import delete_schedules
from dsec.dsecctld.tokens import revoke, valid_tokens, with_descendants
from dsec.errors import Conflict, InvalidRequest
from dsec.spec import DEFAULT_PROJECT

# Those with rows that belong to a project.
_TABLES = (
    tables.names,
    tables.imports,
    tables.uploads,
    tables.build_users,
    tables.members,
    tables.default_projects,
)

log = logging.getLogger(__name__)


async def remove_project(
    ctl: Controller, caller: Caller, request: ProjectRemoval, receipt: Receipt
) -> Nothing:
    projects = ctl.projects
    name = projects.choose(caller.principal, request.project)
    _check(ctl, caller, name)
    async with vacated(ctl, {(name, None)}, force=request.force) as stopping:
        # Without the lock, so that no revocation waits for a task to stop.
        await wait_until_over(ctl, stopping, MAX_WAIT_S)
        async with projects.lock, ctl.catalog.lock:
            _check(ctl, caller, name)
            await ctl.journal.settle()
            if any(live.header.project == name for live in ctl.jobs.values()):
                raise Conflict(f"the tasks of {name} have yet to stop; try again once they have")
            valid = await valid_tokens(ctl)
            ended = with_descendants((row for row in valid if row.project == name), valid)

            def write(connection: Connection) -> None:
                if not request.force:
                    _check_empty(connection, name)
                delete_schedules(connection, tables.schedules.c.project == name)
                for table in _TABLES:
                    connection.execute(table.delete().filter_by(project=name))
                connection.execute(tables.projects.delete().filter_by(name=name))
                Changes(receipts=receipt(Nothing())).write(connection)

            await revoke(ctl, caller, ended, write)
            del projects.by_name[name]
            projects.defaults = {user: p for user, p in projects.defaults.items() if p != name}
            projects.index_managers()
            tell_scheduler(ctl)
    log.info("%s removed the project %s", caller.principal.user, name)
    return Nothing()


def _check(ctl: Controller, caller: Caller, name: str) -> None:
    check_still_valid(ctl.tokens, caller)
    if name == DEFAULT_PROJECT:
        raise InvalidRequest(f"the project {DEFAULT_PROJECT} can't be removed")
    check_governs(ctl, caller.principal, name)
    if below := sorted(p.name for p in ctl.projects.within(name) if p.name != name):
        raise Conflict(f"remove the projects below {name} first, such as {below[-1]}")


def _check_empty(connection: Connection, project: str) -> None:
    names = tables.names
    held = select(func.count()).where(names.c.project == project, names.c.expires_at.is_(None))
    if connection.scalar(held):
        raise Conflict(
            f"{project} has images or snapshots; see `dimage list -A {project}`,"
            " or have them removed with --force"
        )
    if connection.scalar(select(func.count()).where(tables.schedules.c.project == project)):
        raise Conflict(
            f"{project} has schedules; see `dctl schedule list`, or have them removed with --force"
        )
