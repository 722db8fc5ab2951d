"""The verbs of `dsec` for other hosts: `enrol`, `enrolled`, `revoke` and `join`."""

import os
from pathlib import Path

import click

from dsec import api
from dsec.cluster import enrol, join
from dsec.cluster.layout import Size
from dsec.commands.asking import ask
from dsec.commands.display import inert, print_json, print_table
from dsec.commands.entry import complain
from dsec.errors import Conflict
from dsec.home import own_home
from dsec.units import parse_size
from libdsec.transport.blocking import Connection


@click.command("enrol")
@click.argument("name")
@click.option("-o", "--output", metavar="FILE", help="Where to write it [NAME.json]; - prints it.")
@click.option(
    "--ingress",
    "hosts",
    multiple=True,
    metavar="HOST",
    help="Enrol an ingress that clients reach by this name or address. It may be repeated.",
)
@click.option("--replace", is_flag=True, help="Revoke what NAME has, and overwrite FILE.")
def enrol_command(name: str, output: str | None, hosts: tuple[str, ...], replace: bool) -> None:
    """Make the credentials file of a node, or an ingress, on another host.

    There, `dsec join FILE` runs the node, and `dsecingress FILE` the ingress.

    Example: dsec enrol node007 -o node007.json
    """
    enrol.check_name(name)
    path = Path(output or f"{name}.json")
    if output == "-":
        with Connection() as connection:
            credentials = enrol.enrol(connection.call, name, hosts, replace=replace)
        click.echo(credentials.encoded(), nl=False)
        return
    if path.exists() and not (replace and path.is_file()):
        raise Conflict(f"{path} exists; choose another file with -o, or add --replace")
    # Opened first, so that no key is certified and then lost.
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file, Connection() as connection:
            file.write(enrol.enrol(connection.call, name, hosts, replace=replace).encoded())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    start = "dsecingress" if hosts else "dsec join"
    click.echo(inert(f"Enrolled {name}. Move {path} to its host, and run: {start} {path.name}"))


@click.command("enrolled")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
def enrolled_command(as_json: bool) -> None:
    """List the nodes and ingresses that are enrolled.

    Example: dsec enrolled --json
    """
    identities = ask(api.ENROLMENTS, api.Nothing())
    if as_json:
        print_json(identities)
    else:
        rows = [
            (each.name, each.kind, each.enrolled_at, each.fingerprint[:16]) for each in identities
        ]
        print_table(["NAME", "KIND", "ENROLLED", "FINGERPRINT"], rows)


@click.command("revoke")
@click.argument("hosts", nargs=-1, required=True)
def revoke_command(hosts: tuple[str, ...]) -> None:
    """Shut out enrolled nodes or ingresses, such as node[001-004].

    A node's tasks are lost at once. `dctl drain` lets them finish first.

    Example: dsec revoke 'node[001-004]'
    """
    names = enrol.expand_hosts(hosts)
    ask(api.REVOKE_ENROLMENTS, api.Revocation(names=tuple(names)))
    click.echo(f"Revoked {', '.join(names)}.")


@click.command("join")
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--cpus", type=float, metavar="N", help="The CPUs that the node offers.")
@click.option("--mem", metavar="SIZE", help="The memory that the node offers, such as 8G.")
@click.option("--listen", default="", metavar="HOST:PORT", help="Where it serves its sandboxes.")
@click.option("--advertise", default="", metavar="HOST[:PORT]", help="Where clients find that.")
@click.option("--restart", is_flag=True, help="Replace a daemon that runs. Its sandboxes go on.")
@click.option("--standing", "only_asks", is_flag=True, hidden=True)
def join_command(
    file: Path | None,
    cpus: float | None,
    mem: str | None,
    listen: str,
    advertise: str,
    restart: bool,
    only_asks: bool,
) -> None:
    """Start this host's node from a FILE of `dsec enrol`, and return when it takes tasks.

    The file and the flags are kept in DSEC_HOME, so they are needed once. `dsec down` stops it.

    Example: dsec join node007.json --cpus 64 --mem 256G
    """
    home = own_home()
    choices = join.Choices(Size(cpus, None if mem is None else parse_size(mem)), listen, advertise)
    if only_asks:  # For `dsec deploy`.
        print_json(join.standing(home, choices))
        return
    name, started = join.join(home, file, choices, restart=restart)
    click.echo(f"Started {name}." if started else f"{name} runs already.")
    if not started and (changes := join.standing(home, choices).changes):
        complain("dsec", f"`dsec join --restart` applies the new {' and '.join(changes)}")


COMMANDS = (enrol_command, enrolled_command, revoke_command, join_command)
