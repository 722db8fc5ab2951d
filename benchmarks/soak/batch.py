"""Arrays whose tasks succeed, fail, write output and leave files, as their rows say."""

import io
import tarfile
from typing import NamedTuple

from benchmarks.soak.piece import MEMORY_MB, PASSING, Piece
from dsec import api
from dsec.states import State
from libdsec import Job

TASKS = 20
# Enough that the output goes to the store, and not into the database.
_MANY_LINES = 20_000
_SCRIPT = """
cd /tmp
read word number lines code <row
[ -d /witness ] && echo $word >>/witness/ran
echo $word; seq $lines; echo $number >&2
echo $((number * 3)) >$DSEC_RESULT
[ $((number % 2)) = 0 ] && mkdir out && echo $word >out/kept
exit $code
"""


class Row(NamedTuple):
    word: str
    number: int
    lines: int
    code: int

    @property
    def end(self) -> tuple[object, ...]:
        """As `_end` gives it."""
        state = State.FAILED if self.code else State.COMPLETED
        return state, self.code, self.number * 3, 1 - self.number % 2, 1

    @property
    def stdout(self) -> bytes:
        return "\n".join([self.word, *map(str, range(1, self.lines + 1)), ""]).encode()


async def sealed_array(piece: Piece) -> None:
    await _array(piece)


async def warm_array(piece: Piece) -> None:
    await _array(piece, backend="fncall")


async def witnessed_array(piece: Piece) -> None:
    """A file of the host says how often each task really ran."""
    (witness := piece.folder / "ran").touch()
    witness.chmod(0o666)
    piece.folder.chmod(0o755)
    rows = await _array(piece, bind=f"{piece.folder}:/witness")
    words = (row.word for row in rows)
    piece.tally.once_each("runs", f"{piece.name}: the run of", words, witness.read_text())


async def host_chain(piece: Piece) -> None:
    """An array on the host's files, and a job that waits for it and counts what it wrote."""
    options = {"chdir": piece.folder, "job_name": PASSING, "mem": MEMORY_MB, "output": "%A_%a.out"}
    first = await piece.client.submit(
        wrap="echo $DSEC_ARRAY_TASK_ID >>ran", array=range(TASKS // 2), **options
    )
    second = await piece.client.submit(
        wrap="wc -l <ran >$DSEC_RESULT", dependency=f"afterok:{first.id}", **options
    )
    ends = [(task.state, task.result) async for task in second.results()]
    piece.tally.check("tasks", f"job {second.id}", [(State.COMPLETED, TASKS // 2)], ends)
    ran = (piece.folder / "ran").read_text()
    piece.tally.once_each("tasks", f"job {first.id}: task", map(str, range(TASKS // 2)), ran)


async def cut_short(piece: Piece) -> None:
    """One task passes its time limit, and the others are cancelled, started or not."""
    options = {"image": "host", "job_name": PASSING, "mem": MEMORY_MB, "oversubscribe": True}
    cancelled = await piece.client.submit(wrap="sleep 3600", array="0-3%2", **options)
    late = await piece.client.submit(wrap="sleep 3600", time="1s", **options)
    ends = [task.state async for task in late.results()]
    piece.tally.check("tasks", f"job {late.id}", [State.TIMEOUT], ends)
    await cancelled.cancel()
    found = [(task.index, task.state) async for task in cancelled.results()]
    expected = dict.fromkeys(range(4), State.CANCELLED)
    piece.tally.match("tasks", f"job {cancelled.id}: task", expected, found)


async def _array(piece: Piece, **options: str) -> list[Row]:
    choose = piece.random.choice
    rows = [
        Row(piece.word(), number, choose([0] * 4 + [9] * 5 + [_MANY_LINES]), choose([0, 0, 0, 3]))
        for number in piece.random.sample(range(10**6), TASKS)
    ]
    job = await piece.client.submit(
        wrap=_SCRIPT,
        manifest=[{"row": " ".join(map(str, row)) + "\n"} for row in rows],
        input={"row": "/tmp/row"},
        collect="/tmp/out/*",
        job_name=PASSING,
        mem=MEMORY_MB,
        **options,
    )
    ends = [(task.index, _end(task)) async for task in job.results()]
    expected = {index: row.end for index, row in enumerate(rows)}
    piece.tally.match("tasks", f"job {job.id}: task", expected, ends)
    for index, row in enumerate(rows):
        await _check_kept(piece, job, index, row)
    # From the history this time.
    again = {task.index: _end(task) for task in await job.tasks()}
    piece.tally.check("listings", f"the history of job {job.id}", expected, again)
    return rows


def _end(task: api.TaskInfo) -> tuple[object, ...]:
    return task.state, task.exit_code, task.result, task.collected_files, task.attempts


async def _check_kept(piece: Piece, job: Job, index: int, row: Row) -> None:
    what = f"task {job.id}_{index}"
    output = await job.output(index), await job.output(index, stderr=True)
    piece.tally.check("files", f"{what}: output", (row.stdout, b"%d\n" % row.number), output)
    if row.number % 2 == 0:
        data = await piece.controller.call(api.COLLECTED, api.TaskRef(job_id=job.id, index=index))
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            kept = [file.read() for file in map(tar.extractfile, tar.getmembers()) if file]
        piece.tally.check("files", f"{what}: collected", [f"{row.word}\n".encode()], kept)
