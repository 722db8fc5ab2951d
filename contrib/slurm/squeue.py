"""`squeue`: the queue, in Slurm's format."""

import os
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import click

from dsec import api
from dsec.commands import selection
from dsec.commands.display import as_text, format_gres
from dsec.commands.queue_format import TOP_PRIORITY
from dsec.commands.selection import STATE_CODES, list_option
from dsec.contrib.slurm import records
from dsec.contrib.slurm.layout import Field, Layout
from dsec.contrib.slurm.program import accepted, slurm_command
from dsec.contrib.slurm.records import Record
from dsec.errors import InvalidRequest
from dsec.states import State
from dsec.units import format_duration
from libdsec.transport.blocking import Connection

NO_SUCH_JOB = "slurm_load_jobs error: Invalid job id specified"
_SHORT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"


def _limit(record: Record, used_s: int = 0) -> str:
    limit_s = record.term("time_limit_s")
    return format_duration(limit_s - used_s) if limit_s else "UNLIMITED"


def _node_or_reason(record: Record) -> str | None:
    shows_reason = record.task.state is State.PENDING or record.reason != "None"
    return f"({record.reason})" if shows_reason else record.task.node


def _uid(record: Record) -> object:
    account = records.account_of(record.task.user)
    return account.pw_uid if account else "N/A"


FIELDS: dict[str, Field[Record]] = {
    "JobArrayID": Field("i", "JOBID", lambda r: r.id),
    # A task has no number of its own here, so this is its id too: commands take it back.
    "JobID": Field("A", "JOBID", lambda r: r.task.job_id if len(r.indices or ()) > 1 else r.id),
    "ArrayJobID": Field("F", "ARRAY_JOB_ID", lambda r: r.task.job_id),
    "ArrayTaskID": Field("K", "ARRAY_TASK_ID", lambda r: r.index_text),
    "Name": Field("j", "NAME", lambda r: r.task.name),
    "Comment": Field("k", "COMMENT", lambda r: r.text("comment") or "(null)"),
    "UserName": Field("u", "USER", lambda r: r.task.user),
    "UserID": Field("U", "UID", _uid),
    "StateCompact": Field("t", "ST", lambda r: STATE_CODES[r.task.state]),
    "State": Field("T", "STATE", lambda r: r.state),
    "Reason": Field("r", "REASON", lambda r: r.reason),
    "ReasonList": Field("R", "NODELIST(REASON)", _node_or_reason),
    "NodeList": Field("N", "NODELIST", lambda r: r.task.node),
    "BatchHost": Field("B", "EXEC_HOST", lambda r: r.task.node or "n/a"),
    "Partition": Field("P", "PARTITION", lambda r: r.task.partition),
    "Account": Field("a", "ACCOUNT", lambda r: r.task.project),
    "QOS": Field("q", "QOS", lambda r: r.task.qos),
    "PriorityLong": Field("Q", "PRIORITY", lambda r: r.priority),
    "Priority": Field("p", "PRIORITY", lambda r: f"{r.priority / TOP_PRIORITY:.14f}"),
    "Dependency": Field("E", "DEPENDENCY", lambda r: r.dependency),
    "Feature": Field("f", "FEATURES", lambda r: r.text("constraint") or "(null)"),
    "tres-per-node": Field("b", "TRES_PER_NODE", lambda r: _gres(r.gres)),
    "tres-alloc": Field("", "TRES_ALLOC", lambda r: records.tres(r.cpus, r.memory, r.gres)),
    "NumNodes": Field("D", "NODES", lambda r: 1),
    "NumTasks": Field("", "TASKS", lambda r: 1),
    "MinCpus": Field("c", "MIN_CPUS", lambda r: r.cpus),
    "NumCPUs": Field("C", "CPUS", lambda r: r.cpus),
    "MinMemory": Field("m", "MIN_MEMORY", lambda r: r.memory),
    "Nice": Field("y", "NICE", lambda r: r.term("nice")),
    "TimeUsed": Field("M", "TIME", lambda r: format_duration(r.elapsed_s), cuts=False),
    "TimeLimit": Field("l", "TIME_LIMIT", _limit, cuts=False),
    "TimeLeft": Field("L", "TIME_LEFT", lambda r: _limit(r, r.elapsed_s), cuts=False),
    "SubmitTime": Field("V", "SUBMIT_TIME", lambda r: r.task.submitted_at),
    "StartTime": Field("S", "START_TIME", lambda r: r.task.started_at or r.begin_at or "N/A"),
    "EndTime": Field("e", "END_TIME", lambda r: r.deadline or "N/A"),
    "WorkDir": Field("Z", "WORK_DIR", lambda r: r.job.spec.workdir or "(null)"),
    "Command": Field(
        "o", "COMMAND", lambda r: r.job.spec.labels.get(records.COMMAND_LABEL, "(null)")
    ),
}
# The others sort as the text that they print.
_SORT_KEYS: dict[str, Callable[[Record], Any]] = {
    **dict.fromkeys("iAF", lambda r: r.order),
    **dict.fromkeys("pQ", lambda r: r.priority),
    **dict.fromkeys("cC", lambda r: r.cpus),
    "m": lambda r: r.term("memory_bytes"),
    "l": lambda r: r.term("time_limit_s") or float("inf"),
    "M": lambda r: r.elapsed_s,
}


def _gres(counts: dict[str, int]) -> str:
    return format_gres({f"gres:{name}": count for name, count in counts.items()}) or "N/A"


@slurm_command("squeue")
@list_option("-j", "--jobs", "ids", parse=records.parse_ids, metavar="IDS", help="Only these.")
@list_option("-u", "--users", parse=records.parse_users, metavar="USERS", help="Only theirs.")
@selection.me_option
@list_option("-n", "--name", "names", metavar="NAMES", help="Only jobs with these names.")
@list_option("-t", "--states", parse=records.parse_states, metavar="STATES", help="Or `all`.")
@selection.partition_option("-p")
@selection.project_option
@selection.qos_option
@click.option("-w", "--nodelist", metavar="NODES", help="Only tasks on these nodes.")
@click.option("-r", "--array", "unfold", is_flag=True, help="Give each task of an array a line.")
@click.option("-h", "--noheader", is_flag=True, help="Print no header.")
@click.option("-l", "--long", is_flag=True, help="Print whole states, and time limits.")
@click.option("-o", "--format", "codes", metavar="FORMAT", help="Fields, by % codes.")
@click.option("-O", "--Format", "named", metavar="FIELDS", help="Fields, by name.")
@click.option(
    "-S", "--sort", metavar="CODES", envvar="SQUEUE_SORT", default="P,t,-p", help="The order."
)
@accepted("-a", "--all")
@accepted("--local")
def main(
    states: tuple[State, ...] | None,
    nodelist: str | None,
    codes: str | None,
    named: str | None,
    sort: str,
    unfold: bool,
    noheader: bool,
    long: bool,
    me: bool,
    **filters: Any,
) -> int:
    """List DSec's unfinished tasks. With -t, also those that ended in the last five minutes.

    \b
    Examples:
      squeue --me
      squeue -h -j 12 -o '%i %T'
    """
    if not (codes or named or long):
        codes, named = os.environ.get("SQUEUE_FORMAT"), os.environ.get("SQUEUE_FORMAT2")
    text = codes or named or (_LONG if long else _SHORT)
    layout = Layout(FIELDS, text, by_name=bool(named and not codes))
    if me:
        filters["users"] = selection.own_user(filters["users"])
    with Connection() as connection:
        asked = filters.pop("ids")
        ids = asked and records.known_ids(connection, asked)
        if len(asked) == 1 and not ids:
            click.echo(NO_SUCH_JOB, err=True)
            return 1
        found = []
        if states != () and (ids or not asked):
            wanted = api.TaskFilter(ids=ids, states=states or (), **filters)
            since = datetime.now(UTC) - records.RECENT
            found = records.find_records(connection, wanted, ended=bool(states), since=since)
        if nodelist is not None:
            nodes = set(selection.parse_nodes([nodelist]))
            found = [record for record in found if record.task.node in nodes]
        _sort(found, sort)
        if long and not noheader:
            print(time.ctime())
        lines = (each for record in found for each in record.unfolded()) if unfold else found
        layout.print(lines, header=not noheader)
    return 0


def _sort(found: list[Record], order: str) -> None:
    readers = {field.code: field.read for field in FIELDS.values()}
    for sign, code in reversed(re.findall(r"([-+]?)([^-+,])", order)):
        if code not in readers:
            raise InvalidRequest(f"can't sort by {code!r}; use the codes of --format")
        found.sort(key=_SORT_KEYS.get(code, partial(_printed, readers[code])), reverse=sign == "-")


def _printed(read: Callable[[Record], object], record: Record) -> str:
    return as_text(read(record))
