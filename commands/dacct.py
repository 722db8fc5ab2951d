"""`dacct`: every task, with its usage and result, like `sacct`."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import click
from msgspec.structs import replace

from dsec import api
from dsec.commands import selection
from dsec.commands.asking import find_tasks
from dsec.commands.columns import TASK_FIELDS, Columns, parse_sacct_fields
from dsec.commands.display import as_text, print_csv, print_json, print_json_list, print_table
from dsec.commands.entry import command, complain
from dsec.commands.summary import Summary, summarize
from dsec.states import State
from libdsec.moments import parse_moment
from libdsec.transport.blocking import Connection

_DEFAULT_COLUMNS = (
    "id",
    "name",
    "state",
    "exit_code",
    "elapsed_seconds",
    "cpu_seconds",
    "max_memory_bytes",
    "result",
    "reason",
)
# A table is for a glance. CSV and JSON have every value whole.
_MAX_CELL_WIDTH = 100


@command("dacct", context_settings={"allow_extra_args": True})
@selection.jobs_option
@selection.user_option
@selection.list_option("--name", "names", metavar="NAMES", help="Only jobs with these names.")
@selection.list_option(
    "-s",
    "--state",
    "states",
    parse=selection.parse_states,
    metavar="STATES",
    help="Only tasks in these states, such as F,TO,OOM.",
)
@selection.label_option
@selection.partition_option("-r")
@selection.project_option
@selection.qos_option
@click.option("-S", "--starttime", metavar="TIME", help="Leave out tasks that ended before this.")
@click.option("-E", "--endtime", metavar="TIME", help="Leave out tasks submitted after this.")
@selection.list_option(
    "--columns",
    "chosen",
    metavar="COLS",
    help="Manifest columns and result keys to add. With a task field among them, only these.",
)
@selection.list_option(
    "-o",
    "--format",
    "fields",
    parse=parse_sacct_fields,
    metavar="FIELDS",
    help="As --columns, by sacct's names.",
)
@click.option(
    "-X",
    "--allocations",
    is_flag=True,
    expose_value=False,
    help="Accepted: there are no job steps.",
)
@click.option("--summary", is_flag=True, help="Count states, and average numeric results.")
@selection.list_option("--group-by", metavar="COLS", help="A summary for each value of these.")
@click.option("-n", "--noheader", is_flag=True, help="Print no header.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@selection.json_option
def main(
    starttime: str | None,
    endtime: str | None,
    chosen: tuple[str, ...],
    fields: tuple[str, ...],
    summary: bool,
    group_by: tuple[str, ...],
    noheader: bool,
    as_csv: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """List tasks, ended or not, with their usage and results.

    TIME is written as for sacct: 2025-06-30, 14:00, today, now-2hours.

    \b
    Examples:
      dacct -j 12 --columns task_id,passed
      dacct -j 12 --summary --group-by model
    """
    if extra := click.get_current_context().args:
        hint = (
            f"name a job with -j {extra[0]}"
            if extra[0][:1].isdigit()
            else "join a list with commas"
        )
        raise click.UsageError(f"unexpected argument {extra[0]!r}; {hint}")
    chosen = fields + chosen
    summary = summary or bool(group_by)
    if as_csv and as_json:
        raise click.UsageError("--csv and --json can't be used together")
    if summary and chosen:
        raise click.UsageError("a summary takes no --columns; split it with --group-by")
    now = datetime.now(UTC)
    since = None if starttime is None else parse_moment(starttime, now)
    until = None if endtime is None else parse_moment(endtime, now)
    if since and until and since > until:
        raise click.UsageError("--starttime is after --endtime")

    if summary:
        columns = Columns(group_by)
    elif as_json or TASK_FIELDS.intersection(chosen):
        columns = Columns(chosen)
    else:
        columns = Columns(_DEFAULT_COLUMNS + chosen)
    query = api.TaskQuery(since=since, until=until, columns=columns.from_manifest, **filters)
    with Connection() as connection:
        tasks = find_tasks(connection, query)
        if summary:
            _print_summary(tasks, columns, as_csv, as_json, show_headers=not noheader)
        elif as_json:
            print_json_list(replace(task, columns=_by_name(columns, task)) for task in tasks)
        elif as_csv:
            print_csv(columns.names, map(columns.values, tasks), show_headers=not noheader)
        else:
            rows = (list(map(_short, columns.readable_values(task))) for task in tasks)
            print_table(columns.titles, rows, show_headers=not noheader)
    for name in columns.never_found:
        complain("dacct", f"none of these tasks has a manifest column or result key {name!r}")
    for name in sorted(columns.shadowed):
        complain(
            "dacct",
            f"warning: {name!r} is the manifest's column here, which hides the result's key;"
            f" write result.{name} for that, or manifest.{name}",
        )


def _by_name(columns: Columns, task: api.TaskInfo) -> dict[str, object]:
    return dict(zip(columns.names, columns.values(task), strict=True))


def _short(value: object) -> str:
    text = as_text(value)
    return text if len(text) <= _MAX_CELL_WIDTH else f"{text[: _MAX_CELL_WIDTH - 3]}..."


def _print_summary(
    tasks: Iterable[api.TaskInfo],
    group_by: Columns,
    as_csv: bool,
    as_json: bool,
    *,
    show_headers: bool,
) -> None:
    groups = summarize(tasks, lambda task: _by_name(group_by, task))
    if not (groups or group_by.names):
        groups = [Summary(group={}, task_count=0, states={}, results={})]
    if as_json:
        print_json(groups if group_by.names else groups[0])
        return
    states = [state for state in State if any(state in group.states for group in groups)]
    headers = [*group_by.names, "tasks" if as_csv else "TASKS", *states]
    for key in groups[0].results if groups else ():
        headers += (f"mean({key})", f"missing({key})")
    rows = []
    for group in groups:
        row = [*group.group.values(), group.task_count]
        row += (group.states.get(state, 0) for state in states)
        for each in group.results.values():
            row += (each.mean if as_csv or each.mean is None else f"{each.mean:.6g}", each.missing)
        rows.append(row)
    if as_csv:
        print_csv(headers, rows, show_headers=show_headers)
    else:
        print_table(headers, [list(map(_short, row)) for row in rows], show_headers=show_headers)
