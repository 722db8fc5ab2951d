"""The projects with their members, and what a caller may do in each."""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from dsec.api import Quota, Resource, Role
from dsec.config import Config
from dsec.dsecctld.identity import Principal, Scope, is_admin_user
from dsec.errors import Conflict, InvalidRequest, NotFound, PermissionDenied
from dsec.spec import DEFAULT_PROJECT
from dsec.units import format_size


@dataclass(slots=True, kw_only=True)
class Project:
    name: str
    description: str = ""
    shares: int = 1
    quota: Quota = field(default_factory=dict)
    # With none, those of the project above.
    qos: tuple[str, ...] = ()
    created_at: float = 0
    members: dict[str, Role] = field(default_factory=dict)


def parent_of(name: str) -> str:
    """Empty for a project at the top."""
    return name.rpartition("/")[0]


@lru_cache(maxsize=4096)
def lineage(name: str) -> tuple[str, ...]:
    """The name, and those above it, from the nearest."""
    return (name, *lineage(parent_of(name))) if name else ()


def is_within(name: str, top: str) -> bool:
    return name == top or name.startswith(f"{top}/")


def format_amount(resource: Resource, amount: int) -> str:
    match resource:
        case "sandboxes":
            return f"{amount:,} sandbox{'' if amount == 1 else 'es'}"
        case "cpu_millis":
            return f"{amount / 1000:g} CPU{'' if amount == 1000 else 's'}"
        case _:
            return f"{format_size(amount)} of {resource.removesuffix('_bytes')}"


@dataclass(slots=True)
class Projects:
    by_name: dict[str, Project] = field(
        default_factory=lambda: {DEFAULT_PROJECT: Project(name=DEFAULT_PROJECT)}
    )
    # By user.
    defaults: dict[str, str] = field(default_factory=dict)
    # Each a project and a user, or None for all, whose removal is under way.
    leaving: set[tuple[str, str | None]] = field(default_factory=set)
    # By user: where they are listed as a manager, and when each of those projects was created.
    managed: dict[str, dict[str, float]] = field(default_factory=dict)
    # Held by whatever changes projects, members or tokens.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def index_managers(self) -> None:
        """Call after any change to members."""
        self.managed = {}
        for project in self.by_name.values():
            for user, role in project.members.items():
                if role == "manager":
                    self.managed.setdefault(user, {})[project.name] = project.created_at

    def upwards(self, name: str) -> Iterator[Project]:
        """The project and those above it, as far as they still exist."""
        return filter(None, map(self.by_name.get, lineage(name)))

    def within(self, top: str) -> list[Project]:
        return [project for name, project in self.by_name.items() if is_within(name, top)]

    def role_of_user(self, user: str, name: str) -> Role | None:
        """A manager is one of all below, too. A plain member is one of that project alone."""
        if name == DEFAULT_PROJECT:
            return "member"
        if name not in self.by_name:
            return None
        if any(project.members.get(user) == "manager" for project in self.upwards(name)):
            return "manager"
        return self.by_name[name].members.get(user)

    def role(self, principal: Principal, name: str) -> Role | None:
        """The user's, as far as their token reaches."""
        if name not in self.by_name or not is_within(name, principal.project or name):
            return None
        if principal.is_admin:
            return "manager"
        if principal.worker_task:  # Its job is there, even if its user is an admin and no member.
            return "member" if name == principal.project else None
        role = self.role_of_user(principal.user, name)
        return role if Scope.MANAGE in principal.scopes else role and "member"

    def default_of(self, principal: Principal) -> str:
        return principal.project or self.defaults.get(principal.user, DEFAULT_PROJECT)

    def choose(self, principal: Principal, name: str | None) -> str:
        """The project in which a request acts. Whether another's exists is not given away."""
        name = name or self.default_of(principal)
        if principal.project and not is_within(name, principal.project):
            raise PermissionDenied(
                f"this token reaches only the project {principal.project}, not {name!r}"
            )
        if not self.role(principal, name):
            hint = "`dproject list` shows those that -A/--account takes"
            if principal.is_admin:
                raise NotFound(f"there is no project {name!r}; {hint}")
            raise PermissionDenied(f"{principal.user} is in no project {name!r}; {hint}")
        self._check_not_leaving(principal.user, name)
        return self.by_name[name].name

    def check_may_run(self, user: str, name: str, submitted_at: float = math.inf) -> None:
        """For a job that is to run again, whoever asks for that."""
        project = self.by_name.get(name)
        # One that is newer than the job has only taken the name.
        if project is None or (name != DEFAULT_PROJECT and project.created_at > submitted_at):
            raise Conflict(f"the project {name} has been removed; submit the job anew")
        if not (self.role_of_user(user, name) or is_admin_user(user)):
            raise Conflict(f"{user} is no longer in the project {name}; submit the job anew")
        self._check_not_leaving(user, name)

    def _check_not_leaving(self, user: str, name: str) -> None:
        if self.leaving and self.leaving & {(name, None), (name, user)}:
            raise Conflict(f"the project {name}, or {user}'s place in it, is being removed")

    def may_steer(self, principal: Principal, user: str, name: str) -> bool:
        """What that user has in that project."""
        if principal.may_touch(user):
            return is_within(name, principal.project or name)
        return self.role(principal, name) == "manager"

    def allowed_qos(self, name: str, config: Config) -> list[str]:
        lists = [project.qos for project in self.upwards(name) if project.qos]
        return [qos for qos in config.qos if all(qos in allowed for allowed in lists)]

    def choose_qos(self, name: str, qos: str | None, config: Config) -> str:
        """With none, the cluster's default or, where that is barred, the nearest that is not."""
        allowed = self.allowed_qos(name, config)
        if (wanted := qos or config.defaults.qos) in allowed:
            return wanted
        if wanted not in config.qos:
            raise InvalidRequest(
                f"there is no QoS {wanted!r}; this cluster has {', '.join(config.qos)}."
                " Choose one with -q, or drop the flag or its #SBATCH line"
            )
        if qos or not allowed:
            raise PermissionDenied(
                f"the project {name} may not use the QoS {wanted!r};"
                f" it has {', '.join(allowed) or 'none'}"
            )
        priority = config.qos[wanted].priority
        gaps = {each: config.qos[each].priority - priority for each in allowed}
        return min(allowed, key=lambda each: (gaps[each] > 0, abs(gaps[each])))

    def tightest(self, name: str, resource: Resource) -> Project | None:
        """Of the project and those above it, the one with the least quota, if any has one."""
        bounded = (project for project in self.upwards(name) if resource in project.quota)
        return min(bounded, key=lambda project: project.quota[resource], default=None)

    def check_fits(self, name: str, *, sandboxes: int, cpu_millis: int, memory_bytes: int) -> None:
        """Refuses what has to start at once, and would pass a quota even if nothing else ran."""
        for project in self.upwards(name):
            asked: Quota = {
                "sandboxes": sandboxes,
                "cpu_millis": cpu_millis,
                "memory_bytes": memory_bytes,
            }
            for resource, limit in project.quota.items():
                if asked.get(resource, 0) > limit:
                    raise InvalidRequest(
                        f"this needs {format_amount(resource, asked[resource])} at once, and the"
                        f" quota of the project {project.name!r} is"
                        f" {format_amount(resource, limit)}; choose another project with -A, or"
                        " for good with `dproject default`"
                    )
