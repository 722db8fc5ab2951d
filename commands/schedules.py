"""`dctl schedule`: the jobs that `dsub --cron` submits on a schedule, like `scrontab`."""

import click

from dsec import api
from dsec.commands.asking import ask
from dsec.commands.display import as_text, print_json_list, print_table
from dsec.commands.selection import json_option
from libdsec.transport.blocking import Connection

_TITLES = ("ID", "NAME", "USER", "PROJECT", "CRON", "ZONE", "NEXT", "LAST", "JOB", "ERROR")


@click.group()
def schedule() -> None:
    """List and remove the schedules that dsub --cron has made.

    Example: dctl schedule list
    """


@schedule.command("list")
@click.option("-h", "--noheader", is_flag=True, help="Print only the schedules' lines.")
@json_option
def list_schedules(noheader: bool, as_json: bool) -> None:
    """List your schedules, and those in the projects that you manage.

    NEXT and LAST are in your time zone. ERROR says why the last firing submitted nothing.

    Example: dctl schedule list --json
    """
    found = ask(api.SCHEDULES, api.Nothing())
    if as_json:
        print_json_list(found)
    else:
        print_table(_TITLES, map(_row, found), show_headers=not noheader)


@schedule.command()
@click.argument("ids", nargs=-1, required=True, type=click.IntRange(1, 2**62, max_open=True))
def remove(ids: tuple[int, ...]) -> None:
    """Remove schedules. The jobs that they have submitted go on.

    Example: dctl schedule remove 3
    """
    with Connection() as connection:
        for schedule_id in dict.fromkeys(ids):
            connection.call(api.REMOVE_SCHEDULE, api.ScheduleRef(schedule_id=schedule_id))


def print_added(info: api.ScheduleInfo, *, parsable: bool = False) -> None:
    first = as_text(info.next_run_at)
    if info.schedule_id is None:
        print(f"The schedule is valid; it would first run at {first}")
    elif parsable:
        print(info.schedule_id)
    else:
        print(f"Added schedule {info.schedule_id}; it first runs at {first}")


def _row(info: api.ScheduleInfo) -> list[object]:
    return [
        *(info.schedule_id, info.name, info.user, info.project, info.cron, info.time_zone),
        *(info.next_run_at, info.last_run_at or "-", info.last_job_id or "-", info.error),
    ]
