"""Creates projects and changes their terms. A project's terms are set from the one above it."""

import logging
import re
import time
from dataclasses import replace

from sqlalchemy import Connection

from dsec.api import DefaultChoice, Nothing, ProjectSettings
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db import tables
from dsec.dsecctld.db.bulk import upsert
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller, Principal, check_still_valid
from dsec.dsecctld.projects.scheduling import tell_scheduler
from dsec.dsecctld.projects.stored import save_project
from dsec.dsecctld.projects.tree import Project, format_amount, parent_of
from dsec.errors import Conflict, InvalidRequest, LimitExceeded, PermissionDenied
from dsec.spec import DEFAULT_PROJECT

_MAX_DEPTH = 8
_STEP = r"[a-z0-9][a-z0-9._-]{0,63}"
_NAME = re.compile(rf"{_STEP}(/{_STEP}){{0,{_MAX_DEPTH - 1}}}")

_SET_DEFAULT = upsert(tables.default_projects, "user_name project", updated="project")

log = logging.getLogger(__name__)


async def create_project(
    ctl: Controller, caller: Caller, settings: ProjectSettings, receipt: Receipt
) -> Nothing:
    name, limit = settings.project, ctl.config.limits.projects
    if not _NAME.fullmatch(name):
        raise InvalidRequest(
            f"{name!r} is no name for a project; write it like lab/evals, in up to {_MAX_DEPTH}"
            " parts of 64 small letters, digits, . _ and -"
        )
    if parent_of(name) == DEFAULT_PROJECT:
        raise InvalidRequest(f"the project {DEFAULT_PROJECT} can have none below it")
    async with ctl.projects.lock:
        check_governs(ctl, caller.principal, name)
        if name in ctl.projects.by_name:
            raise Conflict(f"the project {name} exists; change it with `dproject set`")
        if len(ctl.projects.by_name) > limit:
            raise LimitExceeded(f"the cluster has {limit:,} projects, the limit (limits.projects)")
        await _apply(ctl, caller, Project(name=name, created_at=time.time()), settings, receipt)
    return Nothing()


async def set_project(
    ctl: Controller, caller: Caller, settings: ProjectSettings, receipt: Receipt
) -> Nothing:
    """What runs or is stored beyond a lowered quota stays, and nothing is added to it."""
    async with ctl.projects.lock:
        name = ctl.projects.choose(caller.principal, settings.project)
        check_governs(ctl, caller.principal, name)
        await _apply(ctl, caller, ctl.projects.by_name[name], settings, receipt)
    return Nothing()


def check_governs(ctl: Controller, principal: Principal, name: str) -> None:
    if parent := parent_of(name):
        if ctl.projects.role(principal, parent) != "manager" and not principal.is_admin:
            raise PermissionDenied(
                f"only a manager of {parent} may create, change or remove {name}"
            )
        ctl.projects.choose(principal, parent)
    elif not principal.is_admin:
        raise PermissionDenied(
            f"only the cluster's owner and root may create, change or remove {name},"
            " a project at the top"
        )


async def _apply(
    ctl: Controller, caller: Caller, before: Project, settings: ProjectSettings, receipt: Receipt
) -> None:
    check_still_valid(ctl.tokens, caller)
    _check_within_parent(ctl, parent_of(before.name), settings)
    quota = before.quota | settings.quota
    project = replace(
        before,
        description=before.description if settings.description is None else settings.description,
        shares=settings.shares or before.shares,
        quota={resource: limit for resource, limit in quota.items() if limit is not None},
        qos=before.qos if settings.qos is None else tuple(dict.fromkeys(settings.qos)),
    )

    def write(connection: Connection) -> None:
        save_project(connection, project)
        Changes(receipts=receipt(Nothing())).write(connection)

    ctl.journal.check_writable()
    await ctl.database.write(write)
    ctl.projects.by_name[project.name] = project
    tell_scheduler(ctl)
    log.info("%s set %r", caller.principal.user, settings)


def _check_within_parent(ctl: Controller, parent: str, settings: ProjectSettings) -> None:
    for resource, limit in settings.quota.items():
        above = ctl.projects.tightest(parent, resource)
        if above and limit is not None and limit > above.quota[resource]:
            raise InvalidRequest(
                f"{above.name} has a quota of {format_amount(resource, above.quota[resource])},"
                f" so a project below it can't have {format_amount(resource, limit)}"
            )
    for qos in settings.qos or ():
        if qos not in ctl.config.qos:
            known = ", ".join(ctl.config.qos)
            raise InvalidRequest(f"there is no QoS {qos!r}; this cluster has {known}")
        ctl.projects.choose_qos(parent, qos, ctl.config)


async def set_default(
    ctl: Controller, caller: Caller, choice: DefaultChoice, receipt: Receipt
) -> Nothing:
    principal = caller.principal
    if principal.project:
        raise PermissionDenied(f"this token's default is its own project, {principal.project}")
    async with ctl.projects.lock:
        name = ctl.projects.choose(principal, choice.project)

        def write(connection: Connection) -> None:
            connection.execute(_SET_DEFAULT, {"user_name": principal.user, "project": name})
            Changes(receipts=receipt(Nothing())).write(connection)

        ctl.journal.check_writable()
        await ctl.database.write(write)
        ctl.projects.defaults[principal.user] = name
    return Nothing()
