"""A task's environment."""

import math
from itertools import islice

from dsec.backends.interface import CALL_FOLDER, PLATFORM_FOLDER
from dsec.dependencies import format_dependencies
from dsec.ids import task_id
from dsec.indices import IndexSet
from dsec.link import DefineJob, Start
from dsec.spec import Stack, is_gpu
from dsec.units import MIB

INPUT_PATH = f"{PLATFORM_FOLDER}/input.json"
RESULT_PATH = f"{PLATFORM_FOLDER}/result.json"
TOOLS_FOLDER = f"{PLATFORM_FOLDER}/bin"
CALL_VARIABLES = {"HOME": CALL_FOLDER, "USER": "nobody", "LOGNAME": "nobody"}

_MAX_VARIABLE_LENGTH = 100_000
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SEALED_DEFAULTS = {"PATH": _SYSTEM_PATH, "HOME": "/root", "LANG": "C.UTF-8"}
# A CPU quota leaves every core visible. These tell programs their share; nproc reads the first.
_THREAD_COUNTS = ("OMP_NUM_THREADS", "PYTHON_CPU_COUNT", "GOMAXPROCS", "RAYON_NUM_THREADS")


def job_variables(job: DefineJob, stack: Stack | None, node_name: str) -> dict[str, str]:
    """What all the tasks of a batch job have."""
    spec = job.spec
    cpus = math.ceil((spec.cpu_millis or 1000) / 1000)
    variables = dict.fromkeys(_THREAD_COUNTS, str(cpus))
    if stack:
        variables |= _SEALED_DEFAULTS | stack.env | spec.env
    else:
        variables |= spec.env
        variables["PATH"] = f"{TOOLS_FOLDER}:{spec.env.get('PATH', _SYSTEM_PATH)}"
        # The submitter's may be hidden or read-only.
        variables["TMPDIR"] = "/tmp"
        variables["PWD"] = spec.workdir or "/"

    facts: dict[str, object] = {
        **dict.fromkeys(("NODELIST", "JOB_NODELIST"), node_name),
        **dict.fromkeys(("CPUS_PER_TASK", "CPUS_ON_NODE", "JOB_CPUS_PER_NODE"), cpus),
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES", "NTASKS", "NPROCS", "TASKS_PER_NODE"), 1),
        **dict.fromkeys(("PROCID", "LOCALID", "NODEID", "GTIDS"), 0),
        "JOB_NAME": spec.name,
        "JOB_USER": job.user,
        "JOB_ACCOUNT": job.project,
        "CLUSTER_NAME": "dsec",
        "SUBMIT_HOST": spec.submit_host,
    }
    if_given = {
        "SUBMIT_DIR": spec.submit_dir,
        "GPUS_ON_NODE": str(sum(n for name, n in spec.gres.items() if is_gpu(name)) or ""),
        "OPEN_MODE": "a" * spec.append_output,
        "JOB_QOS": spec.qos,
        "JOB_PARTITION": ",".join(spec.partitions),
        "JOB_CONSTRAINTS": spec.constraint,
        # A long list would pass the kernel's limit on one variable.
        "JOB_DEPENDENCY": format_dependencies(spec.dependencies)[:_MAX_VARIABLE_LENGTH],
    }
    facts |= {name: text for name, text in if_given.items() if text}
    if job.account:
        facts |= {"JOB_UID": job.account.uid, "JOB_GID": job.account.gid}
    if spec.array is not None:
        facts |= _array_facts(job.job_id, IndexSet.parse(spec.array))
    return variables | _under_both_names(facts) | {"SLURMD_NODENAME": node_name}


def task_variables(job: DefineJob, start: Start) -> dict[str, str]:
    _, index, number = start.attempt
    facts: dict[str, object] = {"MEM_PER_NODE": start.memory_bytes // MIB}
    # Slurm gives each task of an array a job id of its own, and scripts name folders by it.
    facts["JOB_ID"] = facts["JOBID"] = _own_id(job, start)
    if job.spec.array is not None:
        facts["ARRAY_TASK_ID"] = index
    if number > 1:
        facts["RESTART_COUNT"] = number - 1
    variables = _under_both_names(facts) | {"DSEC_ATTEMPT": str(number), "DSEC_RESULT": RESULT_PATH}
    variables |= start.variables
    return variables | {"DSEC_INPUT": INPUT_PATH} if start.row is not None else variables


def interactive_variables(job: DefineJob, start: Start) -> dict[str, str]:
    """None of Slurm's, by which some frameworks would take the sandbox for a cluster."""
    variables = dict.fromkeys(_THREAD_COUNTS, str(math.ceil(start.cpu_millis / 1000)))
    variables |= _SEALED_DEFAULTS | (start.stack.env if start.stack else {})
    return variables | {"DSEC_JOB_ID": _own_id(job, start)}


def completed(
    variables: dict[str, str], login: dict[str, str], start: Start, given: dict[str, str]
) -> dict[str, str]:
    """With the user's HOME and names, unless the image or the job sets them, and with `dsnap`."""
    image = start.stack.env if start.stack else {}
    variables = (
        variables | {name: text for name, text in login.items() if name not in image} | given
    )
    if start.allow_snapshot:
        # First, since on the host image the `dsnap` of the node itself may be in sight.
        variables["PATH"] = f"{TOOLS_FOLDER}:{variables['PATH']}"
    return variables


def _own_id(job: DefineJob, start: Start) -> str:
    return task_id(job.job_id, None if job.spec.array is None else start.attempt.task_index)


def _array_facts(job_id: int, indices: IndexSet) -> dict[str, object]:
    step = list(islice(indices, 2))[-1] - indices.first or 1
    is_regular = indices.last - indices.first == step * (len(indices) - 1)
    return {
        "ARRAY_JOB_ID": job_id,
        "ARRAY_TASK_COUNT": len(indices),
        "ARRAY_TASK_MIN": indices.first,
        "ARRAY_TASK_MAX": indices.last,
        "ARRAY_TASK_STEP": step if is_regular else 1,
    }


def _under_both_names(facts: dict[str, object]) -> dict[str, str]:
    return {
        prefix + key: str(fact) for key, fact in facts.items() for prefix in ("DSEC_", "SLURM_")
    }
