"""`dsec`: start, stop and examine the cluster in `DSEC_HOME`."""

import click

from dsec.cluster import doctor, down, status, up
from dsec.cluster.layout import MAX_NODES, Size
from dsec.commands import deploying, enrolling, keeping
from dsec.commands.completion import completion
from dsec.commands.dashboard import dashboard
from dsec.commands.display import inert, print_json, print_table
from dsec.commands.entry import complain, group
from dsec.commands.slurm_path import slurm_path
from dsec.commands.vm import vm_command
from dsec.home import own_home
from dsec.units import format_size, parse_size
from libdsec.transport.blocking import Connection


@group("dsec")
def main() -> None:
    """Start, stop and examine a cluster on this machine.

    Its files are in DSEC_HOME, else in ~/.local/state/dsec, or /var/lib/dsec for root.

    \b
    Examples:
      dsec up
      dsec dashboard
      dsec down
    """


for _command in (
    *enrolling.COMMANDS,
    *keeping.COMMANDS,
    completion,
    dashboard,
    deploying.deploy_command,
    slurm_path,
    vm_command,
):
    main.add_command(_command)


@main.command("up")
@click.option("--nodes", type=click.IntRange(0, MAX_NODES), metavar="N", help="How many nodes.")
@click.option("--cpus", type=float, metavar="N", help="The CPUs that each node offers.")
@click.option("--mem", metavar="SIZE", help="The memory that each node offers, such as 8G.")
def up_command(nodes: int | None, cpus: float | None, mem: str | None) -> None:
    """Start the daemons that are missing, and return when they are ready.

    At first, one node offers the whole machine, and several split it. From then on, a flag that
    is left out keeps its last value.

    Example: dsec up --nodes 2 --cpus 4 --mem 8G
    """
    home = own_home()
    size = Size(cpus, None if mem is None else parse_size(mem))
    with Connection(home.url, token="", retry_s=0) as connection:
        started = up.up(home, connection.call, nodes, size)
    click.echo(f"Started {', '.join(started.daemons)}." if started.daemons else "Nothing to start.")
    for node in started.nodes:
        cpus = node.cpu_millis / 1000
        offer = f"{cpus:g} CPU{'s' * (cpus != 1)}, {format_size(node.memory_bytes)}"
        closed = f" ({node.state})" if node.state.startswith("drain") else ""
        click.echo(f"{node.name}: {offer}{closed}")
        for lack in node.lacks:
            click.echo(f"  {inert(lack)}")
    if any(node.lacks for node in started.nodes):
        click.echo("`dsec doctor` says how to get what is lacking.")
    click.echo(f"For now, {started.waiting}." if started.waiting else f"Ready at {inert(home.url)}")
    if started.tcp_url:
        click.echo(f"With a token, at {inert(started.tcp_url)}")
    for note in started.notes:
        complain("dsec", note)


@main.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status_command(as_json: bool) -> int:
    """Show which daemons run. Exits with 1 if none does.

    Example: dsec status --json
    """
    home = own_home()
    found = status.status(home)
    if as_json:
        print_json(found)
    elif found.anything_runs:
        pids = {"dsecctld": found.controller.pid} | {node.name: node.pid for node in found.nodes}
        rows = [(name, "running" if pid else "stopped", pid) for name, pid in pids.items()]
        click.echo(inert(found.url))
        print_table(["DAEMON", "STATE", "PID"], rows)
    if not found.anything_runs:
        complain("dsec", f"no cluster runs in {home.path}; `dsec up` starts one")
    return 0 if found.anything_runs else 1


@main.command("down")
@click.option("--force", is_flag=True, help="Kill the tasks that run, and requeue them.")
def down_command(force: bool) -> None:
    """Stop the cluster, unless tasks run. The queue and the history are kept.

    Example: dsec down --force
    """
    home = own_home()
    with Connection(home.url, token="", retry_s=0) as connection:
        stopped = down.down(home, connection.call, force=force)
    click.echo(f"{'Stopped the' if stopped else 'No running'} cluster in {inert(str(home.path))}")


@main.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
def doctor_command(as_json: bool) -> int:
    """Try real sandboxes, and say what this host can do, what it can't, and how to fix that.

    Exits with 1 if something that a cluster needs is missing or invalid.

    Example: dsec doctor
    """
    findings = doctor.examine(own_home())
    if as_json:
        print_json(findings)
    else:
        width = max(len(finding.topic) for finding in findings)
        first_with_fix: dict[str, str] = {}
        for finding in findings:
            click.echo(inert(f"{finding.verdict:<8} {finding.topic:<{width}}  {finding.detail}"))
            first = first_with_fix.setdefault(finding.fix, finding.topic)
            fix = f"as for {first}" if finding.fix and first != finding.topic else finding.fix
            # On lines of its own and not wrapped, so that a command can be copied.
            for number, line in enumerate(fix.splitlines()):
                click.echo(inert(f"{'':<8} {'' if number else 'fix:':>{width}}  {line}"))
    return int(any(finding.verdict in ("missing", "invalid") for finding in findings))
