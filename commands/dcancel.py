"""`dcancel`: cancels or signals tasks, like `scancel`."""

import signal
from typing import Any

import click

from dsec import api
from dsec.commands import selection
from dsec.commands.asking import ask
from dsec.commands.entry import command, complain
from dsec.errors import InvalidRequest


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
    number = signal_to_send(signal_name)
    steering = api.Steering(
        action="cancel" if number is None else "signal",
        signal=number,
        ids=selection.parse_ids(ids),
        **filters,
    )
    if ask(api.STEER, steering).task_count == 0:
        complain("dcancel", f"no {'running' if number else 'unfinished'} task matches")


def signal_to_send(text: str | None) -> int | None:
    """None cancels. So does KILL: the task must not look as if its own code had failed."""
    if text is None:
        return None
    known = {name.removeprefix("SIG"): int(n) for name, n in signal.Signals.__members__.items()}
    known |= {str(number): number for number in range(1, signal.NSIG)}
    if (number := known.get(text.strip().upper().removeprefix("SIG"))) is None:
        raise InvalidRequest(f"{text!r} is not a signal; write it like USR1 or 10")
    return None if number == signal.SIGKILL else number
