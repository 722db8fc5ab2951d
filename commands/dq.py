"""`dq`: the unfinished tasks, like `squeue`."""

import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import click

from dsec import api
from dsec.commands import selection
from dsec.commands.display import print_json_list, print_table
from dsec.commands.entry import command, complain
from dsec.commands.queue_format import FIELDS, LineFormat, queue_rows
from dsec.ids import task_id
from dsec.indices import IndexSet
from libdsec.transport.blocking import Connection

_DEFAULT_CODES = "iPjuTMlR"
# Where squeue cuts a long list of indices too.
_MAX_ID_WIDTH = 64
_WATCH_INTERVAL_S = 2


@command("dq")
@selection.jobs_option
@selection.user_option
@selection.me_option
@selection.list_option("-n", "--name", "names", metavar="NAMES", help="Only jobs with these names.")
@selection.list_option(
    "-t",
    "--states",
    parse=selection.parse_states,
    metavar="STATES",
    help="Only tasks in these states, such as PD,R.",
)
@selection.label_option
@selection.partition_option("-p")
@selection.project_option
@selection.qos_option
@click.option("-r", "--array", "unfold", is_flag=True, help="Give each task of an array a line.")
@click.option("-h", "--noheader", is_flag=True, help="Print no header.")
@click.option("-o", "--format", "layout", metavar="FORMAT", help="Fields, by squeue's % codes.")
@click.option("-l", "--long", is_flag=True, expose_value=False, help="Accepted: the table is long.")
@click.option("--watch", is_flag=True, help="Print again every 2 seconds, until Ctrl-C.")
@selection.json_option
def main(
    unfold: bool,
    noheader: bool,
    layout: str | None,
    watch: bool,
    as_json: bool,
    me: bool,
    **filters: Any,
) -> None:
    """List unfinished tasks, with arrays folded and the reason for each wait.

    \b
    Examples:
      dq -j 12 -t running
      dq -h -r -o '%i %.10M %R'
    """
    if as_json and layout is not None:
        raise click.UsageError("--json and --format can't be used together")
    line_format = None if layout is None else LineFormat(layout)
    if me:
        filters["users"] = selection.own_user(filters["users"])
    query = api.TaskFilter(**filters)
    if query.states and all(state.is_final for state in query.states):
        complain("dq", "tasks that have ended are not in the queue; dacct lists them")
    with Connection() as connection:
        while True:
            entries = connection.call(api.QUEUE, query)
            if as_json:
                print_json_list(task for entry in entries for task in _tasks(entry))
            else:
                if watch:
                    click.clear()
                _print_queue(entries, line_format, unfold=unfold, show_headers=not noheader)
            if not watch:
                return
            sys.stdout.flush()
            time.sleep(_WATCH_INTERVAL_S)


def _print_queue(
    entries: list[api.QueueEntry],
    line_format: LineFormat | None,
    *,
    unfold: bool,
    show_headers: bool,
) -> None:
    codes = line_format.codes if line_format else _DEFAULT_CODES
    titles = [FIELDS[code].title for code in codes]
    rows = queue_rows(entries, codes, datetime.now(UTC), unfold=unfold)
    if line_format is None:
        print_table(titles, map(_with_short_id, rows), show_headers=show_headers)
        return
    if show_headers:
        sys.stdout.write(line_format.line(titles))
    sys.stdout.writelines(map(line_format.line, rows))


def _with_short_id(row: list[str]) -> list[str]:
    if len(row[0]) > _MAX_ID_WIDTH:
        row[0] = row[0][:_MAX_ID_WIDTH].rpartition(",")[0] + ",...]"
    return row


def _tasks(entry: api.QueueEntry) -> Iterator[api.TaskInfo]:
    for index in [None] if entry.indices is None else IndexSet.parse(entry.indices):
        yield api.TaskInfo(
            id=task_id(entry.job_id, index),
            job_id=entry.job_id,
            index=index,
            name=entry.name,
            user=entry.user,
            state=entry.state,
            reason=entry.reason,
            node=entry.node,
            attempts=entry.attempts,
            submitted_at=entry.submitted_at,
            started_at=entry.started_at,
            project=entry.project,
            qos=entry.qos,
            partition=entry.partition,
        )
