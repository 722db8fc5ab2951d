"""`dsec vm worker`: nodes that run inside virtual machines."""

from pathlib import Path

import click

from dsec.cluster.access import require_owner
from dsec.cluster.worker.record import statuses
from dsec.cluster.worker.start import MAX_CPUS, Wishes, start
from dsec.cluster.worker.stop import stop
from dsec.commands.display import print_json, print_table
from dsec.commands.entry import complain
from dsec.home import Home, own_home
from dsec.units import format_size, parse_size
from libdsec.transport.blocking import Connection


@click.group("worker")
def worker_command() -> None:
    """Run nodes inside virtual machines, so that a kernel crash costs only one of those.

    \b
    Example:
      dsec vm worker start guest1
    """


@worker_command.command("start")
@click.argument("name")
@click.option("--cpus", type=click.IntRange(1, MAX_CPUS), metavar="N", help="The guest's [2].")
@click.option("--mem", metavar="SIZE", help="The guest's memory [4G].")
@click.option("--disk", metavar="SIZE", help="The most that its layers and sandboxes take [64G].")
@click.option("--listen", metavar="HOST[:PORT]", help="Where clients reach its sandboxes.")
@click.option(
    "--credentials",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="From `dsec enrol NAME`, where the controller is on another host.",
)
def start_command(
    name: str,
    cpus: int | None,
    mem: str | None,
    disk: str | None,
    listen: str | None,
    credentials: Path | None,
) -> None:
    """Boot a worker VM, and return when its node, NAME, takes tasks.

    One that has crashed boots again as it was, but for the flags that are given.

    \b
    Example:
      dsec vm worker start guest1 --cpus 16 --mem 64G
    """
    memory_bytes, disk_bytes = (None if size is None else parse_size(size) for size in (mem, disk))
    home, wishes = own_home(), Wishes(cpus, memory_bytes, disk_bytes, listen, credentials)
    with _connect(home) as connection:
        started = start(home, connection.call, name, wishes)
    click.echo(f"Started {name}." if started else f"{name} runs already.")
    if not started and wishes != Wishes():
        complain("dsec", f"flags change nothing until `dsec vm worker stop {name}`")


@worker_command.command("stop")
@click.argument("name")
@click.option("--force", is_flag=True, help="Kill the tasks that run, and requeue them.")
def stop_command(name: str, force: bool) -> None:
    """End a worker VM, unless it has tasks, and forget it.

    \b
    Example:
      dsec vm worker stop guest1
    """
    home = own_home()
    with _connect(home) as connection:
        stop(home, connection.call, name, force=force)
    click.echo(f"Stopped {name}.")


@worker_command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
def list_command(as_json: bool) -> None:
    """List this host's worker VMs, with the reason for each that has stopped.

    \b
    Example:
      dsec vm worker list --json
    """
    require_owner(home := own_home())
    workers = statuses(home)
    if as_json:
        print_json(workers)
        return
    rows = [
        (
            *(each.name, each.state, each.pid, each.cpus),
            *map(format_size, (each.memory_bytes, each.disk_bytes)),
            *(each.accel, each.address, each.reason),
        )
        for each in workers
    ]
    headers = ["NAME", "STATE", "PID", "CPUS", "MEMORY", "DISK", "ACCEL", "ADDRESS", "REASON"]
    print_table(headers, rows)


def _connect(home: Home) -> Connection:
    """To this home's own controller, or else to the one that DSEC_URL names."""
    if home.pid_file.exists():
        return Connection(home.url, token="", retry_s=0)
    return Connection(retry_s=0)
