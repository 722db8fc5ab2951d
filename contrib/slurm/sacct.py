"""`sacct`: every task, in Slurm's format. One that has started also has the step `batch`."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

import click

from dsec import api
from dsec.commands import selection
from dsec.commands.display import as_text, inert
from dsec.commands.selection import list_option
from dsec.contrib.slurm import records
from dsec.contrib.slurm.program import accepted, slurm_command
from dsec.contrib.slurm.records import Record, clock
from dsec.errors import InvalidRequest
from dsec.states import State
from dsec.units import KIB
from libdsec.moments import parse_moment
from libdsec.transport.blocking import Connection

_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
_Reader = Callable[[Record], object]


class _Field(NamedTuple):
    # Below zero, it is aligned left.
    width: int
    of_job: _Reader
    of_step: _Reader


def _both(width: int, read: _Reader) -> _Field:
    return _Field(width, read, read)


def _job(width: int, read: _Reader) -> _Field:
    return _Field(width, read, lambda r: "")


def _uid(record: Record) -> object:
    account = records.account_of(record.task.user)
    return account.pw_uid if account else ""


def _state(record: Record) -> str:
    if record.task.state is State.CANCELLED and _uid(record) != "":
        return f"CANCELLED by {_uid(record)}"
    # Slurm's accounting has no such state, and submitit takes one that it doesn't know for an end.
    return "RUNNING" if record.task.state is State.CONFIGURING else record.state


def _step_state(record: Record) -> str:
    was_killed = record.exit[1] and record.task.state is not State.OUT_OF_MEMORY
    return "CANCELLED" if was_killed or record.task.state is State.TIMEOUT else record.state


def _exit(record: Record) -> str:
    was_stopped = record.task.state in (State.CANCELLED, State.TIMEOUT)
    return "0:0" if was_stopped else _step_exit(record)


def _step_exit(record: Record) -> str:
    return "{}:{}".format(*record.exit)


def _limit(record: Record, show: Callable[[int], object]) -> object:
    return show(limit_s) if (limit_s := record.term("time_limit_s")) else "UNLIMITED"


def _cpu_time(record: Record) -> str:
    used_s = (isinstance(record.task, api.TaskInfo) and record.task.cpu_seconds) or 0
    return f"{int(used_s // 60):02}:{used_s % 60:06.3f}" if 0 < used_s < 3600 else clock(used_s)


def _peak(record: Record) -> str:
    peak_bytes = isinstance(record.task, api.TaskInfo) and record.task.max_memory_bytes
    return f"{peak_bytes // KIB}K" if peak_bytes else ""


def _tres(record: Record) -> str:
    return ",".join(sorted(records.tres(record.cpus, record.memory, record.gres).split(",")))


# A name may be cut short, and then means the first here that it starts.
_FIELDS = {
    "Account": _both(10, lambda r: r.task.project),
    "AllocCPUS": _both(10, lambda r: r.cpus),
    "AllocNodes": _both(10, lambda r: int(bool(r.task.node))),
    "AllocTRES": _both(10, lambda r: _tres(r) if r.task.node else ""),
    "Cluster": _both(10, lambda r: "dsec"),
    "Comment": _job(14, lambda r: r.text("comment")),
    "Constraints": _job(19, lambda r: r.text("constraint")),
    "CPUTime": _both(10, lambda r: clock(r.cpus * r.elapsed_s)),
    "CPUTimeRAW": _both(10, lambda r: r.cpus * r.elapsed_s),
    "Elapsed": _both(10, lambda r: clock(r.elapsed_s)),
    "ElapsedRaw": _both(10, lambda r: r.elapsed_s),
    "End": _both(19, lambda r: r.ended_at or "Unknown"),
    "ExitCode": _Field(8, _exit, _step_exit),
    "JobID": _Field(-12, lambda r: r.id, lambda r: f"{r.id}.batch"),
    "JobIDRaw": _Field(-12, lambda r: r.id, lambda r: f"{r.id}.batch"),
    "JobName": _Field(10, lambda r: r.task.name, lambda r: "batch"),
    "MaxRSS": _Field(10, lambda r: "", _peak),
    "NCPUS": _both(10, lambda r: r.cpus),
    "NNodes": _both(8, lambda r: 1),
    "NodeList": _both(15, lambda r: r.task.node or "None assigned"),
    "NTasks": _Field(8, lambda r: "", lambda r: 1),
    "Partition": _job(10, lambda r: r.task.partition),
    "Priority": _job(10, lambda r: r.priority),
    "QOS": _job(10, lambda r: r.task.qos),
    "Reason": _job(22, lambda r: r.reason),
    "ReqCPUS": _both(8, lambda r: r.cpus),
    "ReqMem": _job(10, lambda r: r.memory),
    "ReqNodes": _both(8, lambda r: 1),
    "ReqTRES": _job(10, _tres),
    "Start": _both(19, lambda r: r.task.started_at or ("None" if r.ended_at else "Unknown")),
    "State": _Field(10, _state, _step_state),
    "Submit": _both(19, lambda r: r.task.submitted_at),
    "Timelimit": _job(10, lambda r: _limit(r, clock)),
    "TimelimitRaw": _job(10, lambda r: _limit(r, lambda limit_s: -(-limit_s // 60))),
    "TotalCPU": _both(10, _cpu_time),
    "UID": _job(6, _uid),
    "User": _job(9, lambda r: r.task.user),
    "WorkDir": _job(20, lambda r: r.job.spec.workdir),
}
# Scripts ask for these beside the others. DSec doesn't measure them, so they are empty, as on a
# Slurm that gathers no usage.
_FIELDS |= dict.fromkeys(
    ("AveCPU", "AveRSS", "AveVMSize", "MaxVMSize", "SystemCPU", "UserCPU"), _both(10, lambda r: "")
)


@slurm_command("sacct", context_settings={"help_option_names": ["-h", "--help"]})
@list_option("-j", "--jobs", "ids", parse=records.parse_ids, metavar="IDS", help="Only these.")
@list_option("-u", "--user", "users", parse=records.parse_users, metavar="USERS", help="Theirs.")
@click.option("-a", "--allusers", is_flag=True, help="Every user's jobs that you may see.")
@list_option("--name", "names", metavar="NAMES", help="Only jobs with these names.")
@list_option(
    "-s",
    "--state",
    "states",
    parse=records.parse_states,
    metavar="STATES",
    help="Only in these states.",
)
@selection.partition_option("-r")
@selection.project_option
@selection.qos_option
@click.option("-S", "--starttime", metavar="TIME", help="By default midnight, unless -j is given.")
@click.option("-E", "--endtime", metavar="TIME", help="Leave out jobs submitted after this.")
@list_option(
    "-o",
    "--format",
    "--fields",
    "chosen",
    metavar="FIELDS",
    envvar="SACCT_FORMAT",
    help="Names, each with %WIDTH if wanted.",
)
@click.option("-e", "--helpformat", is_flag=True, help="List the fields.")
@click.option("-b", "--brief", is_flag=True, help="Print only the id, state and exit code.")
@click.option("-X", "--allocations", is_flag=True, help="Leave out the steps.")
@click.option("-n", "--noheader", is_flag=True, help="Print no header.")
@click.option("-p", "--parsable", is_flag=True, help="End each field with |.")
@click.option("-P", "--parsable2", is_flag=True, help="Put | between fields.")
@click.option("--delimiter", default="|", metavar="TEXT", help="In place of |.")
@click.option("--array", "unfold", is_flag=True, help="Give each task of an array a line.")
@accepted("-L", "--allclusters")
@accepted("--local")
def main(
    chosen: tuple[str, ...],
    helpformat: bool,
    brief: bool,
    allocations: bool,
    noheader: bool,
    parsable: bool,
    parsable2: bool,
    delimiter: str,
    unfold: bool,
    **filters: Any,
) -> None:
    """List DSec's tasks, with how they ended.

    \b
    Examples:
      sacct -j 12
      sacct -nXP -S now-2days -o JobID,State,Elapsed
    """
    if helpformat:
        print("\n".join(sorted(_FIELDS)))
        return
    usual = _BRIEF if brief else "" if chosen else _DEFAULT
    columns = [_column(word) for word in [*usual.split(","), *chosen] if word.strip()]

    def show(cells: list[str]) -> None:
        if parsable or parsable2:
            print(delimiter.join(cells) + delimiter * (not parsable2))
        else:
            widths = (field.width for _, field in columns)
            print("".join(f"{_fitted(*pair)} " for pair in zip(cells, widths, strict=True)))

    with Connection() as connection:
        found = _find(connection, **filters)
        is_table = not (parsable or parsable2)
        if not noheader:
            show([name[: abs(field.width)] if is_table else name for name, field in columns])
        if not noheader and is_table:
            show(["-" * abs(field.width) for _, field in columns])
        for record in (each for one in found for each in one.unfolded()) if unfold else found:
            for readers in _readers(record, [field for _, field in columns], not allocations):
                show([inert(as_text(read(record))) for read in readers])


def _find(
    connection: Connection,
    ids: tuple[str, ...],
    states: tuple[State, ...] | None,
    users: tuple[str, ...],
    allusers: bool,
    starttime: str | None,
    endtime: str | None,
    **filters: Any,
) -> list[Record]:
    now = datetime.now(UTC)
    since = parse_moment(starttime or "midnight", now) if starttime or not ids else None
    until = parse_moment(endtime, now) if endtime else None
    known = ids and records.known_ids(connection, ids)
    if states == () or (ids and not known):
        return []
    wanted = api.TaskFilter(
        ids=known, states=states or (), users=() if allusers else users, **filters
    )
    return records.find_records(connection, wanted, ended=True, since=since, until=until)


def _readers(record: Record, fields: list[_Field], steps: bool) -> Iterator[list[_Reader]]:
    yield [field.of_job for field in fields]
    if steps and record.task.started_at:
        yield [field.of_step for field in fields]


def _column(word: str) -> tuple[str, _Field]:
    match = re.fullmatch(r"(\w+)(?:%(-?[0-9]{1,4}))?", word.strip())
    for name, field in _FIELDS.items():
        if match and name.lower().startswith(match[1].lower()):
            return name, field._replace(width=int(match[2] or 0) or field.width)
    raise InvalidRequest(f'error: Invalid field requested: "{word}"; sacct -e lists them')


def _fitted(text: str, width: int) -> str:
    if len(text) > abs(width):
        return text[: abs(width) - 1] + "+"
    return text.ljust(-width) if width < 0 else text.rjust(width)
