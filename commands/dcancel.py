"""`dcancel`: cancels or signals tasks, like `scancel`."""

import signal
from typing import Any

import click

from dsec import api
from dsec.commands import selection
from dsec.commands.entry import command, complain
from dsec.errors import InvalidRequest
from libdsec.transport.blocking import Connection


@command("dcancel")
@click.argument("ids", nargs=-1)
@selection.name_option
@selection.user_option
@selection.me_option
@selection.list_option(
    "-t",
    "--state",
    "states",
    parse=selection.parse_states,
    metavar="STATES",
    help="Only tasks in these states, such as PENDING.",
)
@selection.label_option
@selection.partition_option("-p")
@selection.project_option
@selection.qos_option
@click.option(
    "-s", "--signal", "signal_name", metavar="SIGNAL", help="Send this, and don't cancel."
)
def main(ids: tuple[str, ...], signal_name: str | None, me: bool, **filters: Any) -> None:
    """Cancel the tasks that match all that is given. IDS are like 12, 12_3 or 12_[3-9].

    \b
    Examples:
      dcancel 12
      dcancel -n sweep -t pending
      dcancel -s USR1 12_3
    """
    if me:
        filters["users"] = selection.own_user(filters["users"])
    if not (ids or any(filters.values())):
        raise click.UsageError("name what to cancel, by ids or with a filter such as -n, -u or -t")
    number = None if signal_name is None else signal_number(signal_name)
    # As with scancel, KILL cancels: the task must not look as if its own code had failed.
    if number == signal.SIGKILL:
        number = None
    steering = api.Steering(
        action="cancel" if number is None else "signal",
        signal=number,
        ids=selection.parse_ids(ids),
        **filters,
    )
    with Connection() as connection:
        if connection.call(api.STEER, steering).task_count == 0:
            complain("dcancel", f"no {'running' if number else 'unfinished'} task matches")


def signal_number(text: str) -> int:
    known = {name.removeprefix("SIG"): int(n) for name, n in signal.Signals.__members__.items()}
    known |= {str(number): number for number in range(1, signal.NSIG)}
    try:
        return known[text.strip().upper().removeprefix("SIG")]
    except KeyError:
        raise InvalidRequest(f"{text!r} is not a signal; write it like USR1 or 10") from None
