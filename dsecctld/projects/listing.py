"""Lists a caller's projects, with what they use."""

import math
import time
from collections import Counter
from functools import partial

from dsec.api import RESOURCES, Member, ProjectInfo, ProjectQuery
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.images.storage import stored_bytes
from dsec.dsecctld.projects.tree import is_within, parent_of


async def list_projects(ctl: Controller, caller: Caller, query: ProjectQuery) -> list[ProjectInfo]:
    projects, principal = ctl.projects, caller.principal
    top = query.project and projects.choose(principal, query.project)
    chosen = [
        name
        for name in projects.by_name
        if is_within(name, top or name) and projects.role(principal, name)
    ]
    stored = await stored_bytes(ctl, chosen)
    standing = partial(ctl.cluster.accounts.standing, now=time.time())
    all_use = sum(standing(name).usage_cpu_s for name in projects.by_name if not parent_of(name))
    shares_below = Counter[str]()
    for name, project in projects.by_name.items():
        shares_below[parent_of(name)] += project.shares
    found = []
    for name in sorted(chosen, key=lambda name: name.split("/")):
        if not (role := projects.role(principal, name)):  # It may have gone meanwhile.
            continue
        project, use = projects.by_name[name], standing(name)
        bounds = {resource: projects.tightest(name, resource) for resource in RESOURCES}
        info = ProjectInfo(
            name=name,
            description=project.description,
            role=role,
            is_default=name == projects.default_of(principal),
            shares=project.shares,
            share_fraction=math.prod(
                each.shares / shares_below[parent_of(each.name)] for each in projects.upwards(name)
            ),
            use_fraction=use.usage_cpu_s / all_use if all_use else 0,
            quota=project.quota,
            effective_quota={r: bound.quota[r] for r, bound in bounds.items() if bound},
            used={
                "sandboxes": use.sandboxes,
                "cpu_millis": use.cpu_millis,
                "memory_bytes": use.memory_bytes,
                "storage_bytes": stored[name],
            },
            qos=projects.allowed_qos(name, ctl.config),
            members=[Member(user=u, role=r) for u, r in sorted(project.members.items())],
        )
        found.append(info)
    return found
