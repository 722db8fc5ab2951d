"""The real submitit, with nothing changed but PATH."""

import sys

import pytest

from benchmarks.harness.packages import need_module

PROGRAM = """
import json, operator, os, pathlib, time
import submitit

def wait_for(condition):
    while not condition():
        time.sleep(0.2)

def state(job):
    return job.watcher.get_state(job.job_id, mode="force")

executor = submitit.AutoExecutor(folder=os.path.expanduser("~/logs/%j"))
executor.update_parameters(timeout_min=10, cpus_per_task=1, mem_gb=0.5, slurm_array_parallelism=2)
one = executor.submit(lambda: print("said") or submitit.JobEnvironment().job_id)
many = executor.map_array(operator.truediv, [6, 8, 1], [3, 2, 0])
started = pathlib.Path("started").absolute()
sleeper = executor.submit(lambda: started.touch() or time.sleep(600))
found = {"cluster": executor.cluster, "results": [job.result() for job in many[:2]]}
found["own_id"] = one.result() == one.job_id
found["said"] = "said" in one.stdout()
found["exception"] = str(many[2].exception())

executor.update_parameters(slurm_additional_parameters={"hold": True})
held = executor.map_array(abs, [1, 2, 3])
wait_for(started.exists)
found["before"] = [state(job) for job in (sleeper, *held)]
for job in (sleeper, held[1]):
    job.cancel()
wait_for(lambda: sleeper.done(force_check=True) and state(many[2]) != "RUNNING")
found["after"] = [state(job).split()[0] for job in (one, *many, sleeper, *held)]
print(json.dumps(found))
"""


@pytest.mark.slow
def test_submitit_gets_results_and_exceptions_and_cancels(cluster, with_slurms_names):
    need_module("submitit", "submitit==1.5.4")
    found = with_slurms_names(cluster).json([sys.executable, "-c", PROGRAM], cwd="work")

    assert "ZeroDivisionError" in found.pop("exception")
    assert found == {
        "cluster": "slurm",
        "results": [2, 4],
        "own_id": True,
        "said": True,
        "before": ["RUNNING", "PENDING", "PENDING", "PENDING"],
        "after": [*["COMPLETED"] * 3, "FAILED", "CANCELLED", "PENDING", "CANCELLED", "PENDING"],
    }
