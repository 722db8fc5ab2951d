"""What `scontrol show` prints: lines of `Key=Value`. What DSec lacks has Slurm's unset value."""

import grp
import re
from contextlib import suppress

from hostlist import collect_hostlist

from dsec import api
from dsec.commands.display import as_text, format_gres
from dsec.contrib.slurm.records import COMMAND_LABEL, Record, account_of, clock, megabytes, tres
from dsec.contrib.slurm.sinfo import cpus_of
from dsec.units import MIB

_NODE_STATES = {"draining": "MIXED+DRAIN", "drained": "IDLE+DRAIN", "off": "IDLE+POWERED_DOWN"}


def of_job(record: Record) -> list[str]:
    task, spec, cpus = record.task, record.job.spec, record.cpus
    limit_s = record.term("time_limit_s")
    is_stuck = task.reason.startswith(("JobHeld", "Dependency"))
    eligible = "Unknown" if is_stuck else as_text(record.begin_at or task.submitted_at)
    array = ""
    if record.indices is not None:
        array = f" ArrayJobId={task.job_id} ArrayTaskId={record.index_text}"
        array += f" ArrayTaskThrottle={spec.throttle}" if spec.throttle else ""
    own_id = task.job_id if len(record.indices or ()) > 1 else record.id
    return [
        f"JobId={own_id}{array} JobName={task.name}",
        f"{_owner(task.user)} MCS_label=N/A",
        f"Priority={record.priority} Nice={spec.nice} Account={task.project} QOS={task.qos}",
        f"JobState={record.state} Reason={record.reason} Dependency={record.dependency}",
        f"Requeue={int(spec.requeue)} Restarts={max(task.attempts - bool(task.node), 0)}"
        f" BatchFlag={int(not (spec.foreground or spec.interactive))} Reboot=0"
        " ExitCode={}:{}".format(*record.exit),
        f"RunTime={clock(record.elapsed_s)} TimeLimit={clock(limit_s) if limit_s else 'UNLIMITED'}"
        " TimeMin=N/A",
        f"SubmitTime={as_text(task.submitted_at)} EligibleTime={eligible}",
        f"AccrueTime={eligible}",
        f"StartTime={as_text(task.started_at or record.begin_at or 'Unknown')}"
        f" EndTime={as_text(record.deadline or 'Unknown')} Deadline=N/A",
        "SuspendTime=None SecsPreSuspend=0"
        f" LastSchedEval={as_text(task.started_at or task.submitted_at)} Scheduler=Main",
        f"Partition={task.partition} AllocNode:Sid={spec.submit_host}:0",
        f"ReqNodeList={_hosts(spec.nodelist)} ExcNodeList={_hosts(spec.exclude)}",
        f"NodeList={task.node or ''}",
        *([f"BatchHost={task.node}"] if task.node else []),
        f"NumNodes=1 NumCPUs={cpus} NumTasks=1 CPUs/Task={cpus} ReqB:S:C:T=0:0:*:*",
        f"TRES={tres(cpus, record.memory, record.gres)}",
        "Socks/Node=* NtasksPerN:B:S:C=0:0:*:* CoreSpec=*",
        f"MinCPUsNode={cpus} MinMemoryNode={record.memory} MinTmpDiskNode=0",
        f"Features={spec.constraint or '(null)'} DelayBoot=00:00:00",
        f"OverSubscribe={'YES' if spec.oversubscribe else 'OK'} Contiguous=0 Licenses=(null)"
        " Network=(null)",
        f"Command={spec.labels.get(COMMAND_LABEL, '(null)')}",
        f"WorkDir={spec.workdir or '(null)'}",
        *([f"Comment={spec.comment} "] if spec.comment else []),
        f"StdErr={_file(spec.error or spec.output, record)}",
        "StdIn=/dev/null",
        f"StdOut={_file(spec.output, record)}",
        "Power=",
    ]


def _owner(user: str) -> str:
    if (account := account_of(user)) is None:
        return f"UserId={user}(N/A) GroupId=N/A(N/A)"
    group = str(account.pw_gid)
    with suppress(KeyError):
        group = grp.getgrgid(account.pw_gid).gr_name
    return f"UserId={user}({account.pw_uid}) GroupId={group}({account.pw_gid})"


def _hosts(names: tuple[str, ...] | list[str]) -> str:
    return str(collect_hostlist(list(names)) or "(null)")


def _file(pattern: str | None, record: Record) -> str:
    """A symbol stays where it has no one value yet."""
    task, indices = record.task, record.indices
    known: dict[str, object] = {"%": "%", "A": task.job_id, "n": 0, "t": 0, "s": "batch"}
    known |= {"u": task.user, "x": task.name.replace("/", "_"), "N": task.node}
    if len(indices or ()) <= 1:
        own_id = record.id if indices else task.job_id
        known |= {"j": own_id, "J": own_id, "a": indices.first if indices else 0}

    def fill(match: re.Match[str]) -> str:
        if isinstance(value := known.get(match[2]), int):
            return str(value).zfill(min(int(match[1] or 0), 10))
        return str(value or match[0])

    return re.sub(r"%([0-9]{0,9})(.)", fill, pattern or "/dev/null")


def of_node(node: api.NodeInfo) -> list[str]:
    used, cpus = cpus_of(node)
    features = ",".join(node.features) or "(null)"
    allocated = f"cpu={used},mem={megabytes(node.used_memory_bytes)}" if used else ""
    return [
        f"NodeName={node.name} CoresPerSocket=1",
        f"CPUAlloc={used} CPUEfctv={cpus} CPUTot={cpus} CPULoad={node.load:.2f}",
        f"AvailableFeatures={features}",
        f"ActiveFeatures={features}",
        f"Gres={format_gres(node.gres) or '(null)'}",
        f"NodeHostName={node.name} Version={node.version}",
        f"RealMemory={node.memory_bytes // MIB} AllocMem={node.used_memory_bytes // MIB}"
        f" FreeMem=N/A Sockets={cpus} Boards=1",
        f"State={_NODE_STATES.get(node.state, node.state.upper())} ThreadsPerCore=1 TmpDisk=0"
        " Weight=1 Owner=N/A MCS_label=N/A",
        f"Partitions={','.join(node.partitions)} ",
        f"CfgTRES={tres(cpus, megabytes(node.memory_bytes), node.gres).replace(',node=1', '')}",
        f"AllocTRES={allocated}",
        *([f"Reason={node.reason}"] if node.reason else []),
    ]


def of_partition(partition: api.PartitionInfo, nodes: list[api.NodeInfo]) -> list[str]:
    members = [node for node in nodes if node.name in partition.nodes]
    cpus = sum(cpus_of(node)[1] for node in members)
    memory = megabytes(sum(node.memory_bytes for node in members))
    limit = clock(partition.max_time_s) if partition.max_time_s else "UNLIMITED"
    return [
        f"PartitionName={partition.name}",
        "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL",
        f"AllocNodes=ALL Default={'YES' if partition.default else 'NO'} QoS=N/A",
        f"MaxNodes=1 MaxTime={limit} MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED",
        f"Nodes={_hosts(partition.nodes)}",
        f"State=UP TotalCPUs={cpus} TotalNodes={len(members)} SelectTypeParameters=NONE",
        f"TRES=cpu={cpus},mem={memory},node={len(members)},billing={cpus}",
    ]
