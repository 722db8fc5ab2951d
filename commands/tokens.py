"""`dproject token`: creates, lists and revokes tokens."""

import hashlib
import secrets

import click
import msgspec

from dsec import api
from dsec.commands.asking import ask
from dsec.commands.display import print_json, print_json_list, print_table
from dsec.commands.entry import complain
from dsec.commands.selection import json_option
from dsec.units import parse_time_limit

# Lets a scanner for leaked secrets know a token.
_TOKEN_PREFIX = "dsec_"
_TITLES = ("ID", "USER", "UID", "PROJECT", "RIGHTS", "CREATED", "EXPIRES", "COMMENT")

_users_option = click.option(
    "-u", "--user", "users", multiple=True, metavar="USER", help="This user's tokens. Repeats."
)
_project_option = click.option(
    "-A", "--account", "project", metavar="PROJECT", help="Those bound to it, or to one below it."
)


@click.group()
def token() -> None:
    """Create, list and revoke the tokens that clients give as DSEC_TOKEN.

    \b
    Example:
      dproject token create -A lab/solve --expires 7d
    """


@token.command()
@click.argument("user", required=False)
@click.option(
    "-A", "--account", "project", metavar="PROJECT", help="Reach only it, and those below it."
)
@click.option("--expires", metavar="TIME", help="After this long, such as 12h or 30d.")
@click.option(
    "--role",
    type=click.Choice(["member", "manager"]),
    help="With member, it manages nothing, even if its user does.",
)
@click.option("--host-access", is_flag=True, help="With -A: allow host jobs, binds and -o too.")
@click.option("--comment", default="", metavar="TEXT", help="What it is for.")
@json_option
def create(
    user: str | None,
    project: str | None,
    expires: str | None,
    role: api.Role | None,
    host_access: bool,
    comment: str,
    as_json: bool,
) -> None:
    """Print a new token for yourself or, as the cluster's owner or root, for USER.

    It is shown only this once. Its holder acts as that user. A token for a project, or for a USER
    with no Unix account, runs only sealed jobs, without binds or output files.

    \b
    Examples:
      export DSEC_TOKEN=$(dproject token create ada --comment trainer)
      dproject token create -A lab/solve --role member --expires 7d
    """
    if user == "":
        raise click.UsageError("USER is empty; leave it out for a token of your own")
    if project == "":
        raise click.UsageError("-A is empty; leave it out for a token that is bound to no project")
    lifetime_s = None if expires is None else parse_time_limit(expires)
    if lifetime_s == 0:
        raise click.UsageError("--expires needs a time above zero; leave it out for no expiry")
    secret = _TOKEN_PREFIX + secrets.token_hex(32)
    grant = api.TokenGrant(
        sha256=_sha256(secret),
        user=user or "",
        comment=comment,
        project=project or "",
        role=role,
        lifetime_s=lifetime_s,
        host_access=host_access,
    )
    info = ask(api.ISSUE_TOKEN, grant)
    if as_json:
        print_json({"token": secret, **msgspec.structs.asdict(info)})
    else:
        print(secret)


@token.command("list")
@_users_option
@_project_option
@click.option("-h", "--noheader", is_flag=True, help="Print only the tokens' lines.")
@json_option
def list_(users: tuple[str, ...], project: str | None, noheader: bool, as_json: bool) -> None:
    """List your tokens, and those of the projects that you manage. An admin sees all.

    \b
    Example:
      dproject token list --user ada
    """
    found = ask(api.TOKENS, api.TokenFilter(users=users, project=project or ""))
    if as_json:
        print_json_list(found)
    else:
        print_table(_TITLES, map(_row, found), show_headers=not noheader)


@token.command()
@click.argument("ids", nargs=-1)
@_users_option
@_project_option
def revoke(ids: tuple[str, ...], users: tuple[str, ...], project: str | None) -> None:
    """Revoke the tokens with these IDS, or all of a user's or a project's.

    A token itself may stand for its id. The tokens that they issued end too, and so does their way
    into sandboxes. Jobs go on.

    \b
    Examples:
      dproject token revoke 3fa85f64b2c1
      dproject token revoke --user ada
    """
    if project == "":
        raise click.UsageError("-A is empty")
    if not (ids or users or project):
        raise click.UsageError("name tokens by id, or give --user or --account")
    wanted = api.TokenFilter(ids=tuple(map(_id_of, ids)), users=users, project=project or "")
    if not ask(api.REVOKE_TOKENS, wanted):
        complain("dproject", "there was no token to revoke")


def _sha256(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _id_of(text: str) -> str:
    return api.token_id(_sha256(text)) if text.startswith(_TOKEN_PREFIX) else text


def _row(info: api.TokenInfo) -> list[object]:
    uid = "-" if info.uid is None else info.uid
    rights = "admin" if info.admin else "user" if info.role == "manager" else "member"
    return [
        *(info.id, info.user, uid, info.project or "-", rights),
        *(info.created_at, info.expires_at or "never", info.comment),
    ]
