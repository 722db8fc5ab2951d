"""Submits a step's rollouts, and collects them. Kill it at any time, and start it again.

python examples/worker_rollout/trainer.py FOLDER [--at-once N] [WORD...]
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

from libdsec import DSecError, State
from libdsec.sync import DSecClient, Job

WORKER = Path(__file__).resolve().with_name("worker.py")


def save(path: Path, text: str) -> None:
    """A kill leaves the whole file or none."""
    (partial := path.with_suffix(".partial")).write_text(text)
    os.replace(partial, path)


def find_or_submit(client: DSecClient, folder: Path, words: list[str], at_once: int) -> Job:
    """The name is saved before the job exists, so no kill can lose the job or make a second."""
    if not (folder / "name").exists():
        save(folder / "name", f"rollouts-{uuid.uuid4().hex}")
    name = (folder / "name").read_text()
    if earlier := json.loads(subprocess.check_output(["dacct", "--name", name, "--json"])):
        return client.job(earlier[0]["job_id"])
    save(folder / "problems.jsonl", "".join(json.dumps({"word": word}) + "\n" for word in words))
    return client.submit(
        wrap=shlex.join([sys.executable, str(WORKER)]),
        job_name=name,
        manifest=folder / "problems.jsonl",
        array=f"0-{len(words) - 1}%{at_once}",
        allow_sandboxes=True,
        # The worker is the trainer's own code, so it may use the trainer's own environment.
        host_job=True,
        network="host",
        output=os.devnull,
        cpus_per_task=0.5,
        mem="256M",
    )


def main(folder: Path, words: list[str], at_once: int) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    lost = 0
    with DSecClient() as client:
        for task in find_or_submit(client, folder, words, at_once).results(columns=["word"]):
            if task.state is not State.COMPLETED:
                print(f"{task.id}  discarded: {task.state}; see dlog --stderr {task.id}")
                lost += 1
            elif not (path := folder / f"trajectories-{task.index}.json").exists():
                save(path, json.dumps(task.result, indent=1))
                rewards = [trajectory["reward"] for trajectory in task.result]
                print(f"{task.id}  {task.columns['word']:<8} rewards {rewards}", flush=True)
    print(f"{len(list(folder.glob('trajectories-*.json')))} problems collected, {lost} discarded")
    return int(lost > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run rollouts in the cluster, and collect them.")
    parser.add_argument("folder", type=Path, help="where the step's trajectories go")
    parser.add_argument("words", nargs="*", default=["apple", "river", "stone", "green"])
    parser.add_argument("--at-once", type=int, default=4, help="how many workers (4)")
    given = parser.parse_intermixed_args()
    try:
        sys.exit(main(given.folder, given.words, given.at_once))
    except (DSecError, subprocess.CalledProcessError) as error:
        sys.exit(f"trainer: {error}")
