"""What `dctl show` prints of a job, a task, a node, a partition and a QoS."""

import shlex
from datetime import UTC, datetime

import msgspec

from dsec import api
from dsec.commands.display import format_gres, print_fields, print_table
from dsec.dependencies import format_dependencies
from dsec.network_rules import format_rules
from dsec.spec import NO_DENIALS, Denials, JobSpec, Rules, is_gpu
from dsec.states import OWN_FAILURES, PLATFORM_FAILURES, State
from dsec.units import format_duration, format_size


def job_as_json(job: api.JobInfo) -> dict[str, object]:
    """With every field of the spec, defaults included, and the script as text."""
    spec = msgspec.structs.asdict(job.spec) | {"script": job.spec.script.decode(errors="replace")}
    del spec["env"]
    return msgspec.structs.asdict(job) | {"spec": spec}


def task_as_json(detail: api.TaskDetail, live: api.Guarding | None) -> dict[str, object]:
    return msgspec.structs.asdict(detail.task) | {
        **(msgspec.structs.asdict(live) if live else {}),
        "denials": _denials(detail, live),
        "full_quota": detail.full_quota,
        "attempt_history": detail.attempts,
    }


def print_job(job: api.JobInfo) -> None:
    spec = job.spec
    counts = [f"{job.states[state]} {state}" for state in State if job.states.get(state)]
    fields = {
        "Job": job.job_id,
        "Name": spec.name,
        "Comment": spec.comment,
        "Labels": " ".join(f"{key}={value}" for key, value in spec.labels.items()),
        "User": job.user,
        "Project": job.project,
        "QoS": spec.qos,
        "Priority": job.priority and _priority(job.priority),
        "Kind": _kind(spec),
        "Array": f"{spec.array}%{spec.throttle}" if spec.throttle and spec.array else spec.array,
        "Manifest columns": ", ".join(job.manifest_columns),
        "Tasks": ", ".join(counts),
        "Full quota": spec.array and job.full_quota,
        "Submitted": job.submitted_at,
        "Ended": job.ended_at,
        **_request(spec),
    }
    if spec.interactive and spec.array:
        # The job's own are only those of its first task.
        fields |= dict.fromkeys(("Name", "Labels", "CPUs", "Memory", "Time limit"))
        fields["Limits"] = f"each task has its own; see dq -j {job.job_id} -o '%i %j %C %m %l'"
    print_fields(fields)


def _priority(parts: api.PriorityParts) -> str:
    return (
        f"{parts.total} = QoS {parts.qos} + age {parts.age} + fair share {parts.fair_share}"
        f" - nice {parts.nice}"
    )


def _kind(spec: JobSpec) -> str:
    kind = f"sealed job, image {spec.image}" if spec.sealed else "host job"
    if spec.interactive:
        return f"interactive, {kind}"
    return f"foreground, {kind}" if spec.foreground else kind


def _request(spec: JobSpec) -> dict[str, object]:
    binds = [f"{bind.source}:{bind.target}{':ro' * bind.read_only}" for bind in spec.binds]
    return {
        "CPUs": spec.cpu_millis and f"{spec.cpu_millis / 1000:g}",
        "Memory": spec.memory_bytes and format_size(spec.memory_bytes),
        "Gres": format_gres(spec.gres),
        "GPU mode": spec.gpu_mode if any(map(is_gpu, spec.gres)) else None,
        "Latency class": spec.latency_class,
        "Oversubscribe": "yes" if spec.oversubscribe or spec.interactive else None,
        "Time limit": format_duration(spec.time_limit_s) if spec.time_limit_s else "UNLIMITED",
        "Workspace": spec.workspace,
        "Toolkits": shlex.join(spec.toolkits),
        "Snapshot": spec.snapshot,
        "Allow snapshot": "yes" if spec.allow_snapshot else None,
        "Allow sandboxes": "yes" if spec.allow_sandboxes else None,
        "Backend": spec.backend,
        "Preload": ",".join(spec.preload),
        **_guards(spec.rules, spec.disk_bytes),
        **({"Network": "host"} if spec.network == "host" else {}),
        "Nice": spec.nice or None,
        "Begin": None if spec.begin_at is None else datetime.fromtimestamp(spec.begin_at, UTC),
        "Dependency": format_dependencies(spec.dependencies),
        "Retries": spec.retries or None,
        "Requeue": "yes" if spec.requeue and not spec.interactive else "no",
        "Partition": ",".join(spec.partitions),
        "Constraint": spec.constraint,
        "Only on": ",".join(spec.nodelist),
        "Not on": ",".join(spec.exclude),
        "Arguments": shlex.join(spec.args),
        "Folder": spec.workdir,
        "Binds": shlex.join(binds),
        "Inputs": shlex.join(f"{each.column}:{each.path}" for each in spec.inputs),
        "Collect": shlex.join(spec.collect),
        "Output": spec.output,
        "Error": spec.error,
    }


def _guards(rules: Rules, disk_bytes: int | None) -> dict[str, object]:
    return {
        "Network": format_rules(rules.network),
        "Protected": shlex.join(rules.protect),
        "Hidden": shlex.join(rules.hide),
        "Disk": "UNLIMITED" if disk_bytes == 0 else disk_bytes and format_size(disk_bytes),
    }


def _denials(detail: api.TaskDetail, live: api.Guarding | None) -> Denials:
    return live.denials if live else detail.attempts[-1].denials if detail.attempts else NO_DENIALS


def print_task(detail: api.TaskDetail, live: api.Guarding | None) -> None:
    """`live` is what its node says, while it runs."""
    task, denials = detail.task, _denials(detail, live)
    state: str = task.state
    if task.state in OWN_FAILURES:
        state += " (the task's own failure)"
    elif task.state in PLATFORM_FAILURES:
        state += " (the platform's failure, not the task's)"
    print_fields(
        {
            "Task": task.id,
            "Name": task.name,
            "User": task.user,
            "State": state,
            "Reason": task.reason,
            "Full quota": detail.full_quota,
            "Exit code": task.exit_code,
            "Node": task.node,
            "Submitted": task.submitted_at,
            "Started": task.started_at,
            "Ended": task.ended_at,
            "CPU seconds": None if task.cpu_seconds is None else f"{task.cpu_seconds:.2f}",
            "Max memory": task.max_memory_bytes and format_size(task.max_memory_bytes),
            **(_guards(live.rules, live.disk_bytes) | {"Address": live.address} if live else {}),
            "Denied connections": denials.connections or None,
            "Denied files": denials.files or None,
            "Denied": ", ".join(f"{what} ({count})" for what, count in denials.targets.items()),
            "Collected files": task.collected_files or None,
            "Result": None if task.result is None else msgspec.json.encode(task.result).decode(),
        }
    )
    if detail.attempts:
        print()
        print_table(
            ("ATTEMPT", "NODE", "STATE", "EXIT_CODE", "STARTED", "ENDED", "REASON"),
            [
                (a.number, a.node, a.state, a.exit_code, a.started_at, a.ended_at, a.reason)
                for a in detail.attempts
            ],
        )


def print_node(node: api.NodeInfo) -> None:
    used_memory, memory = format_size(node.used_memory_bytes), format_size(node.memory_bytes)
    cached, bound = format_size(node.cached_bytes), format_size(node.cache_bound_bytes)
    print_fields(
        {
            "Node": node.name,
            "State": node.state,
            "Reason": node.reason,
            "Partitions": ",".join(node.partitions),
            "Tasks": node.task_count,
            "Paused": node.paused_count or None,
            "CPUs": f"{node.used_cpu_millis / 1000:g} of {node.cpu_millis / 1000:g} reserved",
            "Memory": f"{used_memory} of {memory} reserved",
            "Oversubscribed": _oversubscribed(node),
            "Pressure": node.pressure,
            "Load": f"{node.load:.2f}",
            "Layers fetched": format_size(node.fetched_bytes),
            "Layers cached": f"{cached} of {bound}",
            "Backends": ",".join(node.backends),
            "Features": ",".join(node.features),
            "Gres": format_gres(node.gres, node.used_gres),
            "Latency classes": node.latency_classes or "none",
            "Lacks": "; ".join(node.lacks),
            "Pid": node.pid,
            "Version": node.version,
        }
    )


def print_partition(partition: api.PartitionInfo) -> None:
    from hostlist import collect_hostlist

    limit_s = partition.max_time_s
    print_fields(
        {
            "Partition": partition.name,
            "Default": "yes" if partition.default else "no",
            "Max time": format_duration(limit_s) if limit_s else "UNLIMITED",
            "Nodes": collect_hostlist(partition.nodes) or "none",
        }
    )


def print_qos(qos: api.QosInfo) -> None:
    print_fields(
        {
            "QoS": qos.name,
            "Default": "yes" if qos.default else "no",
            "Priority": qos.priority,
            "Preempts": ",".join(qos.preempts) or "none",
            "Grace time": f"{qos.grace_s:g} seconds",
        }
    )


def _oversubscribed(node: api.NodeInfo) -> str | None:
    if not node.shared_cpu_millis:
        return None
    limits = f"{node.shared_cpu_millis / 1000:g} CPUs and {format_size(node.shared_memory_bytes)}"
    return f"limits of {limits}, with {format_size(node.shared_used_memory_bytes)} in use"
