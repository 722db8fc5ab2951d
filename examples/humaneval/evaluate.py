"""Grades a file of HumanEval completions as one sealed job, and prints pass@k.

It joins each completion to its problem, hands the rows to `dsub` with `grader.py` as the script,
and reads the verdicts from `dacct`. docs/sweeps.md is the guide.
"""

import gzip
import importlib.util
import json
import math
import subprocess
import sysconfig
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from dsec.errors import DSecError
from dsec.states import OWN_FAILURES, State
from libdsec.submission.manifest import manifest_rows

DATA_PACKAGE = "human-eval==1.0.3"
COLUMNS = ("task_id", "completion")
GRADER = Path(__file__).resolve().with_name("grader.py")
# The grader's own code for a wrong answer. 128 and up mean that the completion killed it.
WRONG_EXIT_CODE = 3
TIME_LIMIT = "10s"
MEMORY = "256M"
# The folders of the node that the `host` image shows.
VISIBLE_FOLDERS = ("/usr", "/etc", "/opt")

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


def read_completions(path: Path) -> list[Row]:
    rows = manifest_rows(path, indices=None, input_columns=COLUMNS, templates={}, warn=warn)
    return [json.loads(bytes(row.data)) for row in rows]


def make_rows(problems: Mapping[str, Row], completions: Iterable[Row]) -> list[Row]:
    """Each completion with its problem. Its other columns stay, for `dacct --group-by`."""
    rows = []
    for index, row in enumerate(completions):
        for column in COLUMNS:
            if not isinstance(row.get(column), str):
                raise click.ClickException(f"row {index + 1} has no text in the column {column!r}")
        task_id = row["task_id"].strip()
        if task_id not in problems:
            raise click.ClickException(
                f"row {index + 1} has the task_id {task_id[:80]!r}, which is not a HumanEval "
                f"problem; they go from HumanEval/0 to HumanEval/{len(problems) - 1}"
            )
        problem = problems[task_id]
        rows.append(row | {k: problem[k] for k in ("task_id", "prompt", "test", "entry_point")})
    return rows


def write_json_lines(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def job_flags(manifest: Path, time_limit: str = TIME_LIMIT, memory: str = MEMORY) -> list[str]:
    limits = [f"--time={time_limit}", f"--mem={memory}"]
    return [f"--manifest={manifest}", "--image=host", "--job-name=humaneval", *limits, str(GRADER)]


def command(name: str) -> str:
    """DSec's own, whether or not this Python's environment is activated."""
    beside_python = Path(sysconfig.get_path("scripts"), name)
    return str(beside_python) if beside_python.exists() else name


def run_job(rows: Iterable[Row], time_limit: str = TIME_LIMIT, memory: str = MEMORY) -> int:
    """The job's id, once it has ended."""
    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder, "humaneval.jsonl")
        write_json_lines(manifest, rows)
        argv = [command("dsub"), "--parsable", "--wait", *job_flags(manifest, time_limit, memory)]
        # dsub fails whenever a completion is wrong, so only the lack of an id is an error.
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as dsub:
            assert dsub.stdout
            if not (job_id := dsub.stdout.readline().strip()):
                raise click.exceptions.Exit(dsub.wait() or 1)
            click.echo(f"Grading as job {job_id}", err=True)
            dsub.stdout.read()
    return int(job_id)


def read_tasks(job_id: int) -> list[Task]:
    argv = [command("dacct"), "-j", str(job_id), "--columns=task_id", "--json"]
    dacct = subprocess.run(argv, stdout=subprocess.PIPE, check=False)
    if dacct.returncode:
        raise click.exceptions.Exit(dacct.returncode)
    tasks: list[Task] = json.loads(dacct.stdout)
    if not tasks:
        raise click.ClickException(f"there is no job {job_id}")
    return tasks


def verdict(task: Task) -> bool | None:
    """Whether the completion passed, or None if the task does not tell."""
    state, exit_code, result = task["state"], task["exit_code"], task["result"]
    if state == State.COMPLETED:
        return exit_code == 0 and isinstance(result, dict) and result.get("passed") is True
    if state == State.FAILED and exit_code and exit_code != WRONG_EXIT_CODE and exit_code < 128:
        return None  # The grader broke before the completion ran.
    return False if state in OWN_FAILURES else None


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
            f"`dctl retry {job_id} --state STATE`, and then score them with `--job {job_id}`."
        )


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def print_score(tasks: Sequence[Task], ks: Sequence[int] = ()) -> None:
    require_verdicts(tasks)
    verdicts: dict[str, list[bool]] = defaultdict(list)
    for task in tasks:
        if not isinstance(task["columns"]["task_id"], str):
            raise click.ClickException(f"job {task['job_id']} is not a HumanEval job")
        verdicts[task["columns"]["task_id"]].append(bool(verdict(task)))
    counts = [(len(passes), sum(passes)) for passes in verdicts.values()]
    click.echo(f"{sum(passed for _, passed in counts)} of {len(tasks)} completions passed")
    fewest = min(samples for samples, _ in counts)
    for k in ks or [k for k in (1, 10, 100) if k <= fewest]:
        if k > fewest:
            click.echo(f"pass@{k} needs {k} completions of every problem, and one has {fewest}")
        else:
            mean = sum(pass_at_k(*count, k) for count in counts) / len(counts)
            click.echo(f"pass@{k} = {mean:.4f} over {len(counts)} problem(s)")


@click.command(context_settings={"show_default": True})
@click.argument("completions", type=click.Path(path_type=Path), required=False)
@click.option("-k", "ks", type=click.IntRange(1), multiple=True, help="A k to report; repeats.")
@click.option("--time", "time_limit", default=TIME_LIMIT, help="Each completion's time limit.")
@click.option("--mem", "memory", default=MEMORY, help="Each completion's memory.")
@click.option("--job", "job_id", type=int, help="Score an earlier job, and submit nothing.")
def main(
    completions: Path | None, ks: tuple[int, ...], time_limit: str, memory: str, job_id: int | None
) -> None:
    """Grade COMPLETIONS, a file with the columns task_id and completion, and print pass@k."""
    if completions is not None and job_id is None:
        try:
            rows = make_rows(load_problems(), read_completions(completions))
        except DSecError as error:
            raise click.ClickException(str(error)) from None
        if any(map(data_file().is_relative_to, VISIBLE_FOLDERS)):
            warn(f"a completion can read {data_file()}; install it under your home folder instead")
        job_id = run_job(rows, time_limit, memory)
    elif completions is not None or job_id is None:
        raise click.UsageError("give a file of completions, or --job, but not both")
    print_score(read_tasks(job_id), ks)


if __name__ == "__main__":
    main()
