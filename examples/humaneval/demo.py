"""What `scripts/demo` runs: the reference solutions, then bad ones, on a private cluster."""

import math
import os
import signal
import sys
import textwrap
from datetime import datetime

import click
from tabulate import tabulate

from dsec.errors import DSecError
from dsec.states import State
from examples.humaneval import evaluate
from examples.humaneval.bad_completions import BAD_COMPLETIONS, TASK_ID
from libdsec import LocalCluster

# The reference solutions all end, so theirs is only a backstop.
REFERENCE_TIME_LIMIT = "10m"
# The bad ones' limit follows the slowest of those, so an emulated machine gets more time.
MIN_TIME_LIMIT_S = 3
TIME_LIMIT_FACTOR = 4
MAX_REASON_WIDTH = 64


def elapsed_s(task: evaluate.Task) -> float:
    started, ended = (datetime.fromisoformat(task[key]) for key in ("started_at", "ended_at"))
    return (ended - started).total_seconds()


def explain(task: evaluate.Task) -> str:
    """The grader's reason for a wrong answer, and the node's for any other end."""
    from_grader = task["state"] == State.FAILED and task["exit_code"] == evaluate.WRONG_EXIT_CODE
    result = task["result"] if from_grader and isinstance(task["result"], dict) else {}
    reason = str(result.get("reason") or task["reason"]).partition(", at assert ")[0]
    return textwrap.shorten(ascii(reason)[1:-1], MAX_REASON_WIDTH, placeholder=" ...")


def run_demo() -> None:
    problems = evaluate.load_problems()
    click.secho("HumanEval's reference solutions, each in a sealed sandbox", bold=True)
    rows = evaluate.make_rows(problems, evaluate.reference_completions(problems))
    reference = evaluate.read_tasks(evaluate.run_job(rows, REFERENCE_TIME_LIMIT))
    evaluate.print_score(reference)
    if failed := [task for task in reference if not evaluate.verdict(task)]:
        first = failed[0]
        raise click.ClickException(f"{first['columns']['task_id']} failed: {explain(first)}")

    limit_s = max(MIN_TIME_LIMIT_S, math.ceil(TIME_LIMIT_FACTOR * max(map(elapsed_s, reference))))
    click.secho(f"\nBad completions, with {limit_s} s and {evaluate.MEMORY} each", bold=True)
    completions = [{"task_id": TASK_ID, "completion": text} for text in BAD_COMPLETIONS.values()]
    rows = evaluate.make_rows(problems, completions)
    bad = evaluate.read_tasks(evaluate.run_job(rows, f"{limit_s}s"))
    words = {True: "PASSED", False: "wrong", None: "not graded"}
    table = [
        (name, words[evaluate.verdict(task)], task["state"], explain(task))
        for name, task in zip(BAD_COMPLETIONS, bad, strict=True)
    ]
    click.echo(tabulate(table, headers=["One that", "Verdict", "State", "Why"]))
    evaluate.require_verdicts(bad)
    if any(map(evaluate.verdict, bad)):
        raise click.ClickException("a bad completion passed")
    click.echo(f"None of the {len(bad)} passed.")


@click.command()
def main() -> None:
    """Grade HumanEval's reference solutions and some bad ones, on a private cluster."""
    # As an exception, like Ctrl-C, so that the cluster is stopped.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        with LocalCluster() as cluster:
            os.environ.pop("DSEC_TOKEN", None)
            os.environ["DSEC_URL"] = cluster.url
            run_demo()
    except DSecError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main(prog_name="scripts/demo")
