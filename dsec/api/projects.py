"""Projects and tokens."""

from datetime import datetime
from typing import Annotated, Literal, get_args

from msgspec import Meta

from dsec.api.base import Nothing, Report, Route
from dsec.spec import Name, Record

Role = Literal["member", "manager"]
Resource = Literal["sandboxes", "cpu_millis", "memory_bytes", "storage_bytes"]
RESOURCES: tuple[Resource, ...] = get_args(Resource)
# What is left out has no limit but those of the projects above.
Quota = dict[Resource, int]


def token_id(sha256: str) -> str:
    return sha256[:12]


class ProjectQuery(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The projects that the caller may use, each before those below it."""

    # Only this one, and those below it.
    project: Name = ""


class Member(Report, frozen=True, kw_only=True):
    user: str
    role: Role


class ProjectInfo(Report, frozen=True, kw_only=True):
    name: str
    description: str
    # The caller's, also through a project above.
    role: Role
    # The caller's jobs go here unless they name another.
    is_default: bool
    shares: int
    # Its part of the cluster by shares, and of all recent use. Both are from 0 to 1.
    share_fraction: float
    use_fraction: float
    # Its own, and the least of its own and those above.
    quota: Quota
    effective_quota: Quota
    # With all below it.
    used: Quota
    qos: list[str]
    members: list[Member]


class ProjectSettings(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What is left out stays as it is."""

    project: Name
    description: Name | None = None
    shares: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    # None lifts that limit.
    quota: dict[Resource, Annotated[int, Meta(ge=0, lt=2**62)] | None] = {}
    # With none, it may use whichever the project above may.
    qos: Annotated[tuple[Name, ...], Meta(max_length=1000)] | None = None


class ProjectRemoval(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    project: Name
    # Cancel its unfinished tasks and remove its names, rather than refuse.
    force: bool = False


class Membership(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    project: Name
    users: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=1000)]
    # None removes them.
    role: Role | None
    # Cancel the unfinished tasks that they may no longer run, rather than refuse.
    force: bool = False


class MembersSet(Report, frozen=True, kw_only=True):
    # Those who were given a role, and have no Unix account on the controller's host.
    without_account: list[str]


class DefaultChoice(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Where the caller's jobs and names go unless they say."""

    project: Name


class TokenGrant(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Makes a token valid. The caller draws it at random, and sends only its hash.

    A caller's own token bounds it, and fills in what is left out. Revoking that revokes this too.
    """

    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$", max_length=64)]
    # By default the caller. Only an admin may name another.
    user: Name = ""
    comment: Name = ""
    # It reaches only this project and those below it.
    project: Name = ""
    # The most that it may do where its user is a manager.
    role: Role | None = None
    lifetime_s: Annotated[int, Meta(ge=1, le=100 * 365 * 86400)] | None = None
    # A token for a project has its user's Unix account only with this.
    host_access: bool = False


class TokenInfo(Report, frozen=True, kw_only=True):
    id: str
    user: str
    # None without a Unix account, so that its jobs can't touch the host's files.
    uid: int | None
    admin: bool
    project: str | None
    role: Role
    # The id of the token with which it was issued.
    parent: str | None
    comment: str
    created_at: datetime
    expires_at: datetime | None


class TokenFilter(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Tokens that match every field that is set, among those that the caller may revoke."""

    ids: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    # Bound to this project, or to one below it.
    project: Name = ""


PROJECTS = Route("GET", "/v1/projects", ProjectQuery, list[ProjectInfo])
CREATE_PROJECT = Route("POST", "/v1/projects", ProjectSettings, Nothing)
SET_PROJECT = Route("POST", "/v1/projects/set", ProjectSettings, Nothing)
REMOVE_PROJECT = Route("POST", "/v1/projects/remove", ProjectRemoval, Nothing)
SET_MEMBERS = Route("POST", "/v1/projects/members", Membership, MembersSet)
SET_DEFAULT_PROJECT = Route("POST", "/v1/projects/default", DefaultChoice, Nothing)
TOKENS = Route("GET", "/v1/tokens", TokenFilter, list[TokenInfo])
ISSUE_TOKEN = Route("POST", "/v1/tokens", TokenGrant, TokenInfo)
# A filter with no field set is refused. Their tickets, and the tokens they issued, end with them.
REVOKE_TOKENS = Route("POST", "/v1/tokens/revoke", TokenFilter, list[TokenInfo])
