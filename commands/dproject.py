"""`dproject`: who may use the cluster, and for how much, like `sacctmgr`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import click

from dsec import api
from dsec.commands.asking import ask
from dsec.commands.display import inert, print_fields, print_json, print_json_list, print_table
from dsec.commands.entry import complain, group
from dsec.commands.names import nonempty_project
from dsec.commands.selection import json_option, parse_words
from dsec.commands.tokens import token
from dsec.errors import InvalidRequest, NotFound
from dsec.units import format_size, parse_size

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _parse_count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) <= 15):
        raise InvalidRequest(f"{text!r} is not a whole number")
    return int(text)


def _parse_cpus(text: str) -> int:
    try:
        cpus = float(text)
    except ValueError:
        cpus = math.nan
    if not 0 <= cpus < 1e12:
        raise InvalidRequest(f"{text!r} is not a number of CPUs")
    return round(cpus * 1000)


class _Limit(NamedTuple):
    resource: api.Resource
    flag: str
    metavar: str
    title: str
    parse: Callable[[str], int]
    format: Callable[[int], str]


_LIMITS = (
    _Limit("sandboxes", "--sandboxes", "N", "Sandboxes", _parse_count, str),
    _Limit("cpu_millis", "--cpus", "N", "CPUs", _parse_cpus, lambda n: f"{n / 1000:.12g}"),
    _Limit("memory_bytes", "--mem", "SIZE", "Memory", parse_size, format_size),
    _Limit("storage_bytes", "--storage", "SIZE", "Storage", parse_size, format_size),
)


_project_argument = click.argument("project", callback=nonempty_project)
_optional_project = click.argument("project", required=False, callback=nonempty_project)
_users_argument = click.argument("users", nargs=-1, required=True, metavar="USER...")
_noheader_option = click.option("-h", "--noheader", is_flag=True, help="Print no titles.")


def _terms_options(function: _Function) -> _Function:
    options = [
        click.option(
            "--shares",
            type=click.IntRange(1, 10**9),
            metavar="N",
            help="Its weight beside the projects of the same parent. At first, 1.",
        ),
        *(
            click.option(
                limit.flag, limit.resource, metavar=limit.metavar, help="A quota, or `none`."
            )
            for limit in _LIMITS
        ),
        click.option("--qos", metavar="LIST", help="Those that it may use, or `all`."),
        click.option("--description", metavar="TEXT", help="What it is for."),
    ]
    for option in reversed(options):
        function = option(function)
    return function


def _settings(
    project: str, shares: int | None, qos: str | None, description: str | None, **limits: str | None
) -> api.ProjectSettings:
    quota: dict[api.Resource, int | None] = {}
    for limit in _LIMITS:
        if (text := limits[limit.resource]) is not None:
            lifted = text.lower() in ("none", "unlimited", "-1")
            try:
                quota[limit.resource] = None if lifted else limit.parse(text)
            except InvalidRequest as error:
                raise InvalidRequest(f"{limit.flag}: {error}") from None
    allowed = None if qos is None else () if qos.lower() == "all" else parse_words([qos])
    return api.ProjectSettings(
        project=project, shares=shares, quota=quota, qos=allowed, description=description
    )


@group("dproject")
def main() -> None:
    """Say who may use the cluster, and for how much. A PROJECT is a path, such as lab/evals.

    \b
    Examples:
      dproject create lab --shares 3 --cpus 256
      dproject add lab ada --manager
      dproject list
    """


main.add_command(token)


@main.command()
@_project_argument
@_terms_options
def create(project: str, **terms: Any) -> None:
    """Create a project, below one that you manage. Admins create those at the top.

    A quota bounds the project together with all below it.

    \b
    Example:
      dproject create lab/evals --sandboxes 500 --mem 1T --qos normal,low
    """
    ask(api.CREATE_PROJECT, _settings(project, **terms))


@main.command("set")
@_project_argument
@_terms_options
def set_(project: str, **terms: Any) -> None:
    """Change a project that lies below one that you manage.

    A lower quota stops no task and deletes nothing; new ones wait until there is room.

    \b
    Example:
      dproject set lab/evals --cpus 64 --storage none
    """
    if all(value is None for value in terms.values()):
        raise click.UsageError("say what to change, as with --cpus 64")
    ask(api.SET_PROJECT, _settings(project, **terms))


@main.command()
@_project_argument
@click.option("--force", is_flag=True, help="Cancel its tasks; remove its names and schedules.")
def rm(project: str, force: bool) -> None:
    """Remove a project, and revoke its tokens. The history of its jobs stays.

    \b
    Example:
      dproject rm lab/evals
    """
    ask(api.REMOVE_PROJECT, api.ProjectRemoval(project=project, force=force))


@main.command("list")
@_optional_project
@_noheader_option
@json_option
def list_(project: str | None, noheader: bool, as_json: bool) -> None:
    """List your projects, or PROJECT and those below it, with their use against their quotas.

    SHARE is a project's part of the cluster, and USE its part of all recent use. A * marks your
    default, and a ^ the quota of a project above, which the others below that one use too.

    \b
    Example:
      dproject list lab
    """
    found = _find(project)
    if as_json:
        print_json_list(found)
        return
    titles = ("PROJECT", "SHARES", "SHARE", "USE", *(limit.title.upper() for limit in _LIMITS))
    rows = (
        [
            info.name + "*" * info.is_default,
            *(info.shares, f"{info.share_fraction:.0%}", f"{info.use_fraction:.0%}"),
            *(_use(info, limit, "/") + "^" * _is_inherited(info, limit) for limit in _LIMITS),
            ",".join(info.qos),
        ]
        for info in found
    )
    print_table((*titles, "QOS"), rows, show_headers=not noheader)
    if not noheader and any(_is_inherited(info, limit) for info in found for limit in _LIMITS):
        print("\n^ The quota of a project above, which others may fill.")


@main.command()
@_optional_project
@json_option
def show(project: str | None, as_json: bool) -> None:
    """Show a project, or your default one.

    \b
    Example:
      dproject show lab/evals
    """
    info = _find_one(project)
    if as_json:
        print_json(info)
        return

    def use(limit: _Limit) -> str:
        inherited = _is_inherited(info, limit)
        return _use(info, limit, " of ") + " (the quota of a project above)" * inherited

    def users(role: api.Role) -> str:
        return ", ".join(member.user for member in info.members if member.role == role)

    print_fields(
        {
            "Project": info.name,
            "Description": info.description,
            "Your role": info.role,
            "Shares": f"{info.shares}, which is {info.share_fraction:.1%} of the cluster",
            "Recent use": f"{info.use_fraction:.1%} of all",
            **{limit.title: use(limit) for limit in _LIMITS},
            "QoS": ", ".join(info.qos) or "none",
            "Managers": users("manager"),
            "Members": users("member"),
        }
    )


@main.command()
@_optional_project
@_noheader_option
@json_option
def members(project: str | None, noheader: bool, as_json: bool) -> None:
    """List the members of a project. The managers of those above it manage it too.

    \b
    Example:
      dproject members lab
    """
    found = _find_one(project).members
    if as_json:
        print_json_list(found)
    else:
        rows = ((member.user, member.role) for member in found)
        print_table(("USER", "ROLE"), rows, show_headers=not noheader)


@main.command()
@_project_argument
@_users_argument
@click.option("--manager", is_flag=True, help="They manage it, and all below it.")
@click.option("--force", is_flag=True, help="Cancel what a former manager runs below it.")
def add(project: str, users: tuple[str, ...], manager: bool, force: bool) -> None:
    """Add users to a project that you manage, or change their role.

    \b
    Example:
      dproject add lab/evals bob grace
    """
    role: api.Role = "manager" if manager else "member"
    request = api.Membership(project=project, users=users, role=role, force=force)
    reply = ask(api.SET_MEMBERS, request)
    for user in reply.without_account:
        complain("dproject", f"added {user!r}, who has no Unix account here and so needs a token")


@main.command()
@_project_argument
@_users_argument
@click.option("--force", is_flag=True, help="Cancel their unfinished tasks there.")
def remove(project: str, users: tuple[str, ...], force: bool) -> None:
    """Remove users from a project that you manage, and revoke their tokens for it.

    \b
    Example:
      dproject remove lab/evals bob
    """
    request = api.Membership(project=project, users=users, role=None, force=force)
    ask(api.SET_MEMBERS, request)


@main.command()
@_optional_project
def default(project: str | None) -> None:
    """Print or set the project that your jobs and names go to without -A.

    \b
    Example:
      dproject default lab/evals
    """
    if project is None:
        print(inert(_find_one(None).name))
        return
    ask(api.SET_DEFAULT_PROJECT, api.DefaultChoice(project=project))


def _find(project: str | None) -> list[api.ProjectInfo]:
    return ask(api.PROJECTS, api.ProjectQuery(project=project or ""))


def _find_one(project: str | None) -> api.ProjectInfo:
    for info in _find(project):
        if project or info.is_default:
            return info
    # An admin may choose one without being a member, and a token is never an admin's.
    raise NotFound("this token can't use your default project; name one that `dproject list` shows")


def _is_inherited(info: api.ProjectInfo, limit: _Limit) -> bool:
    return info.quota.get(limit.resource) != info.effective_quota.get(limit.resource)


def _use(info: api.ProjectInfo, limit: _Limit, between: str) -> str:
    amounts = info.used[limit.resource], info.effective_quota.get(limit.resource)
    return between.join(limit.format(amount) for amount in amounts if amount is not None)
