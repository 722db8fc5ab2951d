"""`dlog`: a task's output, during or after."""

import codecs
import re
import sys
import time
from collections.abc import Iterator
from itertools import chain, groupby, islice

import click

from dsec import api
from dsec.commands.asking import named_tasks, task_ref
from dsec.commands.display import inert
from dsec.commands.entry import command, complain
from dsec.errors import DSecError
from libdsec.output import NODE_RETRY_S, Call, Notice, Reading, Sleep, read_output
from libdsec.transport.blocking import Connection
from libdsec.transport.retry import DEFAULT_RETRY_S, WAIT_RETRY_S

_COLOUR = r"\x1b\[[0-9;]*m"


@command("dlog")
@click.argument("ids", metavar="ID")
@click.option("--stderr", is_flag=True, help="Print standard error, not standard output.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the task has ended.")
def main(ids: str, stderr: bool, follow: bool) -> None:
    """Print a task's output, while it runs or afterwards. Several tasks are printed in turn.

    A pipe or a file gets the exact bytes. A terminal gets no escape codes.

    \b
    Examples:
      dlog -f 12_3
      dlog --stderr '12_[3-9]'
    """
    stream: api.Stream = "stderr" if stderr else "stdout"
    with Connection(retry_s=WAIT_RETRY_S if follow else DEFAULT_RETRY_S) as connection:
        tasks = named_tasks(connection, ids)
        first = list(islice(tasks, 2))
        for task in _with_output(connection, chain(first, tasks)):
            if len(first) > 1:
                complain("dlog", f"task {task.id}")
            if not (task.attempts or follow):
                complain("dlog", f"task {task.id} has not started")
                continue
            reading = read_output(task_ref(task), stream, follow=follow)
            pieces = _pieces(connection, reading)
            for piece in _for_terminal(pieces) if sys.stdout.isatty() else pieces:
                sys.stdout.buffer.write(piece)
                sys.stdout.buffer.flush()


def _with_output(connection: Connection, tasks: Iterator[api.TaskInfo]) -> Iterator[api.TaskInfo]:
    for job_id, of_job in groupby(tasks, lambda task: task.job_id):
        if connection.call(api.JOB, api.JobRef(job_id=job_id)).spec.interactive:
            complain(
                "dlog", f"job {job_id} is interactive: each command's output goes to its caller"
            )
        else:
            yield from of_job


def _pieces(controller: Connection, reading: Reading) -> Iterator[bytes]:
    answer: object = None
    while True:
        try:
            step = reading.send(answer)
        except StopIteration:
            return
        answer = None
        if isinstance(step, Call):
            answer = _answer(controller, step)
        elif isinstance(step, Sleep):
            time.sleep(step.duration_s)
        elif isinstance(step, Notice):
            complain("dlog", step.text)
        else:
            yield step


def _answer(controller: Connection, call: Call) -> object:
    try:
        if call.ticket is None:
            return controller.call(call.route, call.request)
        with Connection(call.ticket.url, call.ticket.token, retry_s=NODE_RETRY_S) as node:
            return node.call(call.route, call.request)
    except DSecError as error:
        return error


def _for_terminal(pieces: Iterator[bytes]) -> Iterator[bytes]:
    for text in codecs.iterdecode(pieces, "utf-8", "backslashreplace"):
        harmless = inert(re.sub(_COLOUR, "", text), keep="\n\r\t")
        yield harmless.encode(sys.stdout.encoding, "backslashreplace")
