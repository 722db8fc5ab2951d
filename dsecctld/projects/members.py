"""Adds and removes members, and changes their roles."""

import asyncio
import logging
import pwd
from dataclasses import replace

from sqlalchemy import Connection

from dsec.api import Membership, MembersSet
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.bulk import upsert
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.db.tables import default_projects, members
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller, check_still_valid, is_admin_user, vet_user
from dsec.dsecctld.projects.tree import Project, Projects
from dsec.dsecctld.projects.vacating import vacated
from dsec.dsecctld.tokens import revoke, valid_tokens, with_descendants
from dsec.errors import InvalidRequest, LimitExceeded, NotFound, PermissionDenied
from dsec.spec import DEFAULT_PROJECT

_MAX_MEMBERS = 10_000
_SET_MEMBER = upsert(members, "project user_name role", updated="role")

log = logging.getLogger(__name__)


async def set_members(
    ctl: Controller, caller: Caller, request: Membership, receipt: Receipt
) -> MembersSet:
    """Where users lose their place, so do their tasks, their tokens and their default."""
    projects = ctl.projects
    async with projects.lock:
        check_still_valid(ctl.tokens, caller)
        name = projects.choose(caller.principal, request.project)
        if name == DEFAULT_PROJECT:
            raise InvalidRequest(f"everyone is a plain member of {DEFAULT_PROJECT}")
        if projects.role(caller.principal, name) != "manager":
            raise PermissionDenied(f"only a manager of {name} may change its members")
        changed = _changed(projects.by_name[name], request)
        added = request.users if request.role else ()
        reply = MembersSet(without_account=await asyncio.to_thread(_without_account, added))
        lost = _places_lost(projects, changed, set(request.users))
        undefaulted = [user for project, user in lost if projects.defaults.get(user) == project]
        valid = await valid_tokens(ctl)
        ended = with_descendants((t for t in valid if (t.project, t.user_name) in lost), valid)

        def write(connection: Connection) -> None:
            for user in request.users:
                row = {"project": name, "user_name": user}
                if request.role:
                    connection.execute(_SET_MEMBER, row | {"role": request.role})
                else:
                    connection.execute(members.delete().filter_by(**row))
            for user in undefaulted:
                connection.execute(default_projects.delete().filter_by(user_name=user))
            Changes(receipts=receipt(reply)).write(connection)

        # An admin needs no membership to run tasks.
        barred = {(project, user) for project, user in lost if not is_admin_user(user)}
        async with vacated(ctl, barred, force=request.force):
            await revoke(ctl, caller, ended, write)
            projects.by_name[name] = changed
            projects.index_managers()
            for user in undefaulted:
                del projects.defaults[user]
    log.info("%s set %r", caller.principal.user, request)
    return reply


def _without_account(users: tuple[str, ...]) -> list[str]:
    missing = []
    for user in dict.fromkeys(users):
        try:
            pwd.getpwnam(user)
        except KeyError:
            missing.append(user)
    return missing


def _changed(project: Project, request: Membership) -> Project:
    after = dict(project.members)
    for user in dict.fromkeys(request.users):
        if request.role:
            vet_user(user)
            after[user] = request.role
        elif not after.pop(user, None):
            raise NotFound(f"{user!r} is not listed in {project.name}; see `dproject show`")
    if len(after) > _MAX_MEMBERS:
        raise LimitExceeded(f"a project may have {_MAX_MEMBERS:,} members")
    return replace(project, members=after)


def _places_lost(projects: Projects, changed: Project, users: set[str]) -> set[tuple[str, str]]:
    after = Projects(projects.by_name | {changed.name: changed})
    below = [project.name for project in projects.within(changed.name)]
    return {
        (name, user)
        for user in users & projects.by_name[changed.name].members.keys()
        for name in below
        if projects.role_of_user(user, name) and not after.role_of_user(user, name)
    }
