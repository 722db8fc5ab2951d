"""Grades a file of HumanEval completions as one sealed job, and prints pass@k.

It joins each completion to its problem, hands the rows to `dsub` with `grader.py` as the script,
and reads the verdicts from `dacct`. docs/sweeps.md is the guide.
"""

import gzip
import importlib.util
import json
import math
import re
import subprocess
import sysconfig
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from dsec import api
from dsec.commands.waiting import wait_for_job
from dsec.errors import DSecError
from dsec.states import OWN_FAILURES, State
from libdsec.submission.manifest.source import read_file
from libdsec.transport.blocking import Connection

DATA_PACKAGE = "human-eval==1.0.3"
COLUMNS = ("task_id", "completion")
GRADER = Path(__file__).resolve().with_name("grader.py")
# The grader's own code for a wrong answer. 128 and up mean that the completion killed it.
WRONG_EXIT_CODE = 3
TIME_LIMIT = "10s"
MEMORY = "256M"
# The folders of the node that the `host` image shows.
VISIBLE_FOLDERS = ("/usr", "/etc", "/opt")
FENCE = re.compile(r"^[ \t]*```", re.MULTILINE)

Row = dict[str, Any]
# An object of `dacct --json`.
Task = dict[str, Any]


def warn(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)


def data_file() -> Path:
    package = importlib.util.find_spec("human_eval")
    if package is None or package.origin is None:
        raise click.ClickException(f"no problems here; run: pip install --no-deps {DATA_PACKAGE}")
    return Path(package.origin).resolve().with_name("data") / "HumanEval.jsonl.gz"


def load_problems() -> dict[str, Row]:
    with gzip.open(data_file()) as lines:
        return {problem["task_id"]: problem for problem in map(json.loads, lines)}


def reference_completions(problems: Mapping[str, Row]) -> list[Row]:
    return [{"task_id": key, "completion": p["canonical_solution"]} for key, p in problems.items()]


def read_completions(path: Path, problems: Mapping[str, Row]) -> list[Row]:
    completions, fenced_lines = [], []
    for line, data in read_file(str(path), COLUMNS, warn):
        try:
            completions.append(checked_completion(json.loads(data), problems))
        except ValueError as error:
            raise click.ClickException(f"{path} line {line}: {error}") from None
        if FENCE.search(completions[-1]["completion"]):
            fenced_lines.append(line)
    if not completions:
        raise click.ClickException(f"{path} has no rows")
    if not any(row["completion"].strip() for row in completions):
        warn(f"every completion in {path} is empty, and so is wrong")
    if fenced_lines:
        warn(
            f"{len(fenced_lines)} of {len(completions)} completions have a Markdown fence (```), "
            f"the first at {path} line {fenced_lines[0]}. They run as they are, and a fence is a "
            "SyntaxError; keep only the code inside it"
        )
    return completions


def checked_completion(row: Row, problems: Mapping[str, Row]) -> Row:
    for column in COLUMNS:
        name = column if column in row else next((n for n in row if n.lower() == column), None)
        if name is None:
            present = ", ".join(map(repr, list(row)[:20])) or "none"
            raise ValueError(f"there is no column {column!r}; the row has {present}")
        row[column] = row.pop(name)
    # A model that gave no answer gave a wrong one.
    completion = "" if row["completion"] is None else row["completion"]
    if not isinstance(completion, str):
        raise ValueError(f"the completion is not text: {json.dumps(completion)[:80]}")
    task_id = str(row["task_id"]).strip()
    if task_id not in problems:
        hint = f"they go from HumanEval/0 to HumanEval/{len(problems) - 1}"
        if f"HumanEval/{task_id}" in problems:
            hint = f"write it as HumanEval/{task_id}"
        raise ValueError(f"the task_id {task_id[:80]!r} is not a HumanEval problem; {hint}")
    return row | {"task_id": task_id, "completion": completion}


def make_rows(problems: Mapping[str, Row], completions: Iterable[Row]) -> list[Row]:
    """Each completion with its problem. Its other columns stay, for `--by` and `dacct`."""
    keys = ("prompt", "test", "entry_point")
    return [row | {key: problems[row["task_id"]][key] for key in keys} for row in completions]


def group_name(value: object) -> str:
    return json.dumps(value)


def require_scorable(rows: Sequence[Row], ks: Sequence[int], by: str | None) -> None:
    """Grading may take long, so what could not be reported afterwards is refused first."""
    if by is not None and all(row.get(by) is None for row in rows):
        present = ", ".join(map(repr, list(rows[0])[:20]))
        raise click.ClickException(f"--by: no row has a column {by!r}; the first has {present}")
    samples = Counter((row["task_id"], by and group_name(row.get(by))) for row in rows)
    (task_id, group), fewest = samples.most_common()[-1]
    if (k := max(ks, default=1)) > fewest:
        where = f" where {by} = {group}" if by else ""
        raise click.ClickException(
            f"pass@{k} needs {k} completions of every problem, and {task_id} has {fewest}{where}"
        )


def write_json_lines(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def job_flags(
    manifest: Path, time_limit: str = TIME_LIMIT, memory: str = MEMORY, backend: str = "container"
) -> list[str]:
    limits = [f"--time={time_limit}", f"--mem={memory}", f"--backend={backend}"]
    if backend == "fncall":
        limits.append("--preload=__future__,ctypes,json,signal,typing,math")
    return [f"--manifest={manifest}", "--image=host", "--job-name=humaneval", *limits, str(GRADER)]


def command(name: str) -> str:
    """DSec's own, whether or not this Python's environment is activated."""
    beside_python = Path(sysconfig.get_path("scripts"), name)
    return str(beside_python) if beside_python.exists() else name


def run_job(
    rows: Iterable[Row],
    time_limit: str = TIME_LIMIT,
    memory: str = MEMORY,
    backend: str = "container",
) -> int:
    """The job's id, once it has ended."""
    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder, "humaneval.jsonl")
        write_json_lines(manifest, rows)
        argv = [
            command("dsub"),
            "--parsable",
            "--wait",
            *job_flags(manifest, time_limit, memory, backend),
        ]
        # dsub fails whenever a completion is wrong, so only the lack of an id is an error.
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as dsub:
            assert dsub.stdout
            if not (job_id := dsub.stdout.readline().strip()):
                raise click.exceptions.Exit(dsub.wait() or 1)
            click.echo(f"Grading as job {job_id}", err=True)
            dsub.stdout.read()
    return int(job_id)


def wait_until_ended(job_id: int) -> None:
    with Connection() as connection:
        progress = connection.call(api.PROGRESS, api.ProgressQuery(job_id=job_id))
        if not progress.done:
            click.echo(f"Waiting for job {job_id}; `dq -j {job_id}` shows what is left", err=True)
            wait_for_job(connection, job_id, progress.task_count)


def read_tasks(job_id: int, by: str | None = None, with_completions: bool = False) -> list[Task]:
    columns = ",".join(COLUMNS) if with_completions else "task_id"
    columns += "" if by is None else f",manifest.{by}"
    argv = [command("dacct"), "-j", str(job_id), f"--columns={columns}", "--json"]
    dacct = subprocess.run(argv, stdout=subprocess.PIPE, check=False)
    if dacct.returncode:
        raise click.exceptions.Exit(dacct.returncode)
    tasks: list[Task] = json.loads(dacct.stdout)
    if not tasks:
        raise click.ClickException(f"there is no job {job_id}")
    return tasks


def require_humaneval(tasks: Sequence[Task]) -> None:
    if not all(isinstance(task["columns"]["task_id"], str) for task in tasks):
        raise click.ClickException(f"job {tasks[0]['job_id']} is not a HumanEval job")


def verdict(task: Task) -> bool | None:
    """Whether the completion passed, or None if the task does not tell."""
    state, exit_code, result = task["state"], task["exit_code"], task["result"]
    if state == State.COMPLETED:
        return exit_code == 0 and isinstance(result, dict) and result.get("passed") is True
    if state == State.FAILED and exit_code and exit_code != WRONG_EXIT_CODE and exit_code < 128:
        return None  # The grader broke before the completion ran.
    return False if state in OWN_FAILURES else None


def save_failed(tasks: Sequence[Task], path: Path) -> None:
    """Those that did not pass, as a file that can be edited and graded again."""
    rows = [
        {name.removeprefix("manifest."): value for name, value in task["columns"].items()}
        for task in tasks
        if not verdict(task)
    ]
    try:
        write_json_lines(path, rows)
    except OSError as error:
        raise click.ClickException(f"can't write {path}: {error.strerror}") from None
    click.echo(f"Wrote the {len(rows)} that did not pass to {path}", err=True)


def require_verdicts(tasks: Sequence[Task]) -> None:
    """A score that counted the platform's failures as wrong answers would be too low."""
    if ungraded := [task for task in tasks if verdict(task) is None]:
        states = Counter(task["state"] for task in ungraded)
        job_id, first = ungraded[0]["job_id"], ungraded[0]["id"]
        raise click.ClickException(
            f"no score: {len(ungraded)} of {len(tasks)} completions were not graded "
            f"({', '.join(f'{count} {state}' for state, count in states.items())}), "
            "which does not make them wrong.\n"
            f"See why with `dctl show {first}` and `dlog --stderr {first}`. Run them again with "
            f"`dctl retry {job_id} --state {','.join(states)}`, "
            f"and then score them with `--job {job_id}`."
        )


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def print_scores(tasks: Sequence[Task], ks: Sequence[int], by: str | None) -> None:
    require_verdicts(tasks)
    if all(map(ran_out_of_memory, tasks)):
        warn("every completion ran out of memory; --mem may be too low for Python itself")
    if by is None:
        print_score(tasks, ks)
        return
    groups: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        groups[group_name(task["columns"][f"manifest.{by}"])].append(task)
    if list(groups) == [group_name(None)]:
        raise click.ClickException(f"--by: job {tasks[0]['job_id']} has no column {by!r}")
    for name, group in groups.items():
        click.echo(f"{by} = {name}")
        print_score(group, ks, indent="  ")


def ran_out_of_memory(task: Task) -> bool:
    reason = task["result"].get("reason") if isinstance(task["result"], dict) else ""
    return task["state"] == State.OUT_OF_MEMORY or str(reason).startswith("raised MemoryError")


def print_score(tasks: Sequence[Task], ks: Sequence[int] = (), indent: str = "") -> None:
    require_verdicts(tasks)
    verdicts: dict[str, list[bool]] = defaultdict(list)
    for task in tasks:
        verdicts[task["columns"]["task_id"]].append(bool(verdict(task)))
    counts = [(len(passes), sum(passes)) for passes in verdicts.values()]
    lines = [f"{sum(passed for _, passed in counts)} of {len(tasks)} completions passed"]
    fewest = min(samples for samples, _ in counts)
    for k in ks or [k for k in (1, 10, 100) if k <= fewest]:
        if k > fewest:
            lines.append(f"pass@{k} needs {k} completions of every problem, and one has {fewest}")
        else:
            mean = sum(pass_at_k(*count, k) for count in counts) / len(counts)
            lines.append(f"pass@{k} = {mean:.4f} over {len(counts)} problem(s)")
    click.echo("\n".join(indent + line for line in lines))


def refuse_new_limits() -> None:
    """With --job they would do nothing, and the old score would pass for a new one."""
    source = click.get_current_context().get_parameter_source
    for name, flag in (("time_limit", "--time"), ("memory", "--mem"), ("backend", "--backend")):
        if source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(
                f"--job runs nothing again, so {flag} can't apply; "
                f"write the failures with --save-failed FILE, then grade FILE with {flag}"
            )


@click.command(context_settings={"show_default": True})
@click.argument("completions", type=click.Path(path_type=Path), required=False)
@click.option("-k", "ks", type=click.IntRange(1), multiple=True, help="A k to report; repeats.")
@click.option("--time", "time_limit", default=TIME_LIMIT, help="Each completion's time limit.")
@click.option("--mem", "memory", default=MEMORY, help="Each completion's memory.")
@click.option("--backend", type=click.Choice(["container", "fncall"]), default="container")
@click.option("--job", "job_id", type=int, help="Score an earlier job, and submit nothing.")
@click.option("--by", metavar="COLUMN", help="A score for each value of this column.")
@click.option(
    "--save-failed",
    "failed",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the completions that did not pass to this file, as JSON Lines.",
)
def main(
    *,
    completions: Path | None,
    ks: tuple[int, ...],
    time_limit: str,
    memory: str,
    backend: str,
    job_id: int | None,
    by: str | None,
    failed: Path | None,
) -> None:
    """Grade COMPLETIONS, a file with the columns task_id and completion, and print pass@k."""
    if completions and failed and completions.resolve() == failed.resolve():
        raise click.UsageError(f"--save-failed would overwrite {completions}; name another file")
    if failed and not failed.parent.is_dir():
        raise click.UsageError(f"--save-failed: there is no folder {failed.parent}")
    try:
        if completions is not None and job_id is None:
            problems = load_problems()
            rows = make_rows(problems, read_completions(completions, problems))
            require_scorable(rows, ks, by)
            if any(map((path := data_file()).is_relative_to, VISIBLE_FOLDERS)):
                warn(f"a completion can read {path}; install it under your home folder instead")
            job_id = run_job(rows, time_limit, memory, backend)
        elif completions is None and job_id is not None:
            refuse_new_limits()
            wait_until_ended(job_id)
        else:
            raise click.UsageError("give a file of completions, or --job, but not both")
    except DSecError as error:
        raise click.ClickException(str(error)) from None
    tasks = read_tasks(job_id, by, with_completions=failed is not None)
    require_humaneval(tasks)
    if failed is not None:
        save_failed(tasks, failed)
    print_scores(tasks, ks, by)


if __name__ == "__main__":
    main()
