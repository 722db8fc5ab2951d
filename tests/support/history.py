"""What clients and scripts saw during a run of faults, and which promises that breaks."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class History:
    # The job's id that each submission was answered with, by its name, which is unique.
    acknowledged: dict = field(default_factory=dict)
    # (task, state, result), whenever a client saw that a task had ended.
    ends_seen: set = field(default_factory=set)
    # (task, attempt), as each script wrote it down outside DSec.
    starts: list = field(default_factory=list)
    # For each sandbox, what its commands counted: each adds a line to a file and counts the lines.
    counts: dict = field(default_factory=dict)
    # (node, since, until), where it was cut off for so long that its attempts may be lost.
    absences: list = field(default_factory=list)

    # From the database, afterwards. (id, name) of the batch jobs, and their tasks by id.
    jobs: list = field(default_factory=list)
    tasks: dict = field(default_factory=dict)
    # (task, number, is_interactive, has_started, node, state, ended_at)
    attempts: list = field(default_factory=list)


def broken_promises(history, tasks_per_job):
    return [
        *_of_submissions(history, tasks_per_job),
        *_of_results(history),
        *_of_attempts(history),
        *(
            f"commands in {sandbox} did not each run once: {counts}"
            for sandbox, counts in history.counts.items()
            if counts != list(range(1, len(counts) + 1))
        ),
    ]


def _of_submissions(history, tasks_per_job):
    for name, job_id in history.acknowledged.items():
        if (job_id, name) not in history.jobs:
            yield f"the acknowledged job {job_id} is gone"
        for index in range(tasks_per_job):
            if f"{job_id}_{index}" not in history.tasks:
                yield f"task {job_id}_{index} is gone"
    for name, count in Counter(name for _, name in history.jobs).items():
        if count > 1:
            yield f"the submission {name} acted {count} times"


def _of_results(history):
    """Each script succeeds, and gives the number of its attempt."""
    for task_id, task in history.tasks.items():
        if task["state"] != "COMPLETED":
            yield f"{task_id} is {task['state']}"
        elif task["result"] != task["attempts"]:
            yield f"{task_id} has the result of a stale attempt"
        elif (task_id, task["attempts"]) not in history.starts:
            yield f"{task_id} has a result and never ran"
    for task_id, *end in history.ends_seen:
        task = history.tasks.get(task_id, {})
        if end != [task.get("state"), task.get("result")]:
            yield f"the end of {task_id} changed from {end}"


def _of_attempts(history):
    recorded = {(task, number) for task, number, *_ in history.attempts}
    for start, count in Counter(history.starts).items():
        if count > 1 or start not in recorded:
            yield f"attempt {start} ran {count} times, with {int(start in recorded)} record"
    for task, number, is_interactive, has_started, node, state, ended_at in history.attempts:
        was_away = any(n == node and since <= ended_at <= to for n, since, to in history.absences)
        if state != "COMPLETED" and not (state == "NODE_FAIL" and was_away):
            yield f"attempt {number} of {task} ended {state} though its node was there"
        may_run_again = state == "NODE_FAIL" and not (is_interactive and has_started)
        if (task, number + 1) in recorded and not may_run_again:
            yield f"{task} ran again after attempt {number}"
