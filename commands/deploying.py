"""`dsec deploy`."""

import sys
import tempfile
import threading
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import click

from dsec.cluster.enrol import expand_hosts
from dsec.cluster.layout import Size
from dsec.commands.display import inert, print_json
from dsec.errors import Unsupported
from dsec.units import parse_size
from libdsec.transport.blocking import Connection


@click.command("deploy")
@click.argument("hosts", nargs=-1, required=True)
@click.option("--cpus", type=float, metavar="N", help="The CPUs that each node offers.")
@click.option("--mem", metavar="SIZE", help="The memory that each node offers, such as 8G.")
@click.option("--home", default="", metavar="DIR", help="DSEC_HOME on each host, on its own disk.")
@click.option("--python", metavar="PATH", help="On each host [python3.N, as here].")
@click.option("-F", "ssh_config", metavar="FILE", help="In place of ~/.ssh/config.")
@click.option("-l", "user", metavar="USER", help="Log in as this user.")
@click.option("--sudo", is_flag=True, help="Become root there, with no password.")
@click.option(
    "--parallel", type=click.IntRange(1, 512), default=32, metavar="N", help="Hosts at a time [32]."
)
@click.option("--check", is_flag=True, help="Only log in and look. Change nothing.")
@click.option("--restart", is_flag=True, help="Restart even the nodes that are up to date.")
@click.option("--readmit", is_flag=True, help="Enrol again those that have been revoked.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
def deploy_command(
    *,
    hosts: tuple[str, ...],
    cpus: float | None,
    mem: str | None,
    home: str,
    python: str | None,
    ssh_config: str | None,
    user: str | None,
    sudo: bool,
    parallel: int,
    check: bool,
    restart: bool,
    readmit: bool,
    as_json: bool,
) -> int:
    """Install, start and upgrade nodes over SSH, on HOSTS such as node[001-160].

    Each gets a copy of this installation. Nodes that need a restart get it one at a time, and
    their sandboxes go on. It is safe to run again. Exits with 1 if any host failed.

    Example: dsec deploy 'node[001-160]' -l admin --sudo
    """
    names = expand_hosts(hosts)
    Size(cpus, None if mem is None else parse_size(mem)).check()
    if not (find_spec("paramiko") and find_spec("packaging")):
        raise Unsupported("deploying needs an extra; in DSec's clone, run pip install '.[deploy]'")
    from tqdm import tqdm

    from dsec.cluster.deploy.release import Release
    from dsec.cluster.deploy.rollout import Outcome, Rollout, Wishes

    wishes = Wishes(
        ssh_flags=_flags({"-F": ssh_config, "-l": user}),
        node_flags=_flags({"--cpus": cpus, "--mem": mem}),
        home=home,
        python=python or Wishes.python,
        sudo=sudo,
        parallel=parallel,
        restart=restart,
        readmit=readmit,
        only_check=check,
    )
    outcomes: dict[str, Outcome] = {}
    width, telling = max(map(len, names)), threading.Lock()
    with Connection() as connection, tempfile.TemporaryDirectory(prefix="dsec-") as scratch:
        rollout = Rollout(connection.call, release := Release(Path(scratch)), wishes)
        with tqdm(total=len(names), unit="host", leave=False, disable=None) as bar:

            def tell(outcome: Outcome) -> None:
                line = f"{outcome.host:<{width}}  {outcome.verdict:<9}  {outcome.detail}".rstrip()
                with telling, tqdm.external_write_mode(sys.stderr):
                    outcomes[outcome.host] = outcome
                    click.echo(inert(line), err=as_json or outcome.verdict == "failed")
                    bar.update()

            rollout.run(names, tell)
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    if as_json:
        print_json([outcomes[name] for name in names])
    else:
        click.echo(f"{release.name}: {', '.join(f'{n} {word}' for word, n in counts.items())}")
    return int("failed" in counts)


def _flags(values: dict[str, object]) -> list[str]:
    return [word for flag, value in values.items() if value for word in (flag, str(value))]
