"""`dproject`: who may use the cluster, like `sacctmgr`."""

import hashlib
import secrets

import click
import msgspec

from dsec import api
from dsec.commands.display import print_json, print_json_list, print_table
from dsec.commands.entry import complain, group
from dsec.commands.selection import json_option
from libdsec.transport.blocking import Connection

# Lets a scanner for leaked secrets know a token.
_TOKEN_PREFIX = "dsec_"
_TITLES = ("ID", "USER", "UID", "RIGHTS", "CREATED", "COMMENT")

_users_option = click.option(
    "-u", "--user", "users", multiple=True, metavar="USER", help="This user's tokens. Repeats."
)


@group("dproject")
def main() -> None:
    """Say who may use the cluster.

    \b
    Example:
      dproject token create ada
    """


@main.group()
def token() -> None:
    """Create, list and revoke the tokens that clients give as DSEC_TOKEN.

    \b
    Example:
      dproject token create ada
    """


@token.command()
@click.argument("user", required=False)
@click.option("--comment", default="", metavar="TEXT", help="What it is for.")
@json_option
def create(user: str | None, comment: str, as_json: bool) -> None:
    """Print a new token for yourself or, as the cluster's owner or root, for USER.

    It is shown only this once. It gives its holder that user's jobs and sandboxes, and no other's.
    A USER with no Unix account can run only sealed jobs, without binds or output files.

    \b
    Example:
      export DSEC_TOKEN=$(dproject token create ada --comment trainer)
    """
    if user == "":
        raise click.UsageError("USER is empty; leave it out for a token of your own")
    secret = _TOKEN_PREFIX + secrets.token_hex(32)
    sha256 = hashlib.sha256(secret.encode()).hexdigest()
    with Connection() as connection:
        grant = api.TokenGrant(sha256=sha256, user=user or "", comment=comment)
        info = connection.call(api.ISSUE_TOKEN, grant)
    if as_json:
        print_json({"token": secret, **msgspec.structs.asdict(info)})
    else:
        print(secret)


@token.command("list")
@_users_option
@click.option("-h", "--noheader", is_flag=True, help="Print only the tokens' lines.")
@json_option
def list_tokens(users: tuple[str, ...], noheader: bool, as_json: bool) -> None:
    """List your tokens or, as the cluster's owner or root, everyone's.

    \b
    Example:
      dproject token list --user ada
    """
    with Connection() as connection:
        found = connection.call(api.TOKENS, api.TokenFilter(users=users))
    if as_json:
        print_json_list(found)
    else:
        print_table(_TITLES, map(_row, found), show_headers=not noheader)


@token.command()
@click.argument("ids", nargs=-1)
@_users_option
def revoke(ids: tuple[str, ...], users: tuple[str, ...]) -> None:
    """Revoke the tokens with these IDS, or all of a user's.

    The controller refuses them at once. Sandboxes that their holders have opened stay open to them
    for up to 12 hours; cancel those to end that too.

    \b
    Examples:
      dproject token revoke 3fa85f64b2c1
      dproject token revoke --user ada
    """
    if not (ids or users):
        raise click.UsageError("name tokens by id, or give --user")
    with Connection() as connection:
        if not connection.call(api.REVOKE_TOKENS, api.TokenFilter(ids=ids, users=users)):
            complain("dproject", "there was no token to revoke")


def _row(info: api.TokenInfo) -> list[object]:
    uid = "-" if info.uid is None else info.uid
    rights = "admin" if info.admin else "user"
    return [info.id, info.user, uid, rights, info.created_at, info.comment]
