"""`scancel`: cancels or signals tasks, and says nothing of those that have ended."""

from typing import Any

import click

from dsec import api
from dsec.commands import selection
from dsec.commands.dcancel import signal_to_send
from dsec.commands.entry import complain
from dsec.commands.selection import list_option
from dsec.contrib.slurm import records
from dsec.contrib.slurm.program import slurm_command
from dsec.errors import InvalidRequest, NotFound
from dsec.states import State
from libdsec.transport.blocking import Connection


@slurm_command("scancel")
@click.argument("ids", nargs=-1)
@selection.name_option
@list_option("-u", "--user", "users", parse=records.parse_users, metavar="USER", help="Theirs.")
@selection.me_option
@list_option(
    "-t",
    "--state",
    "states",
    parse=records.parse_states,
    metavar="STATES",
    help="Only in these states.",
)
@selection.partition_option("-p")
@selection.project_option
@selection.qos_option
@click.option(
    "-s", "--signal", "signal_name", metavar="SIGNAL", help="Send this signal, and don't cancel."
)
@click.option("-Q", "--quiet", is_flag=True, help="Say nothing of unknown ids.")
@click.option("-f", "--full", is_flag=True, help="Signal the script too.")
@click.option("-b", "--batch", is_flag=True, help="Signal only the script.")
def main(
    ids: tuple[str, ...],
    states: tuple[State, ...] | None,
    signal_name: str | None,
    quiet: bool,
    full: bool,
    batch: bool,
    me: bool,
    **filters: Any,
) -> None:
    """Cancel the DSec tasks that match all that is given. A signal spares their scripts.

    \b
    Examples:
      scancel 12 13_4
      scancel --me --state PENDING
    """
    if me:
        filters["users"] = selection.own_user(filters["users"])
    if not (ids or states is not None or any(filters.values())):
        raise InvalidRequest("error: No job identification provided")
    number = signal_to_send(signal_name)
    if states == ():
        return
    with Connection() as connection:

        def steer(chosen: tuple[str, ...]) -> None:
            steering = api.Steering(
                action="signal" if number else "cancel",
                signal=number,
                recipients="all" if full else "script" if batch else "others",
                ids=chosen,
                states=states or (),
                **filters,
            )
            try:
                connection.call(api.STEER, steering)
            except NotFound as error:
                # Nothing was done. One unknown id must not save the others.
                if len(chosen) > 1:
                    steer(chosen[: len(chosen) // 2])
                    steer(chosen[len(chosen) // 2 :])
                elif not quiet:
                    complain("scancel", f"error: {error}")

        steer(records.parse_ids(ids))
