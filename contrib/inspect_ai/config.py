"""What a task says of its sandbox: nothing, an image, a `DSecConfig`, or a Compose file."""

import os
import shlex
from typing import Any

from inspect_ai.util import ComposeConfig, is_compose_yaml, is_dockerfile, parse_compose_yaml
from pydantic import BaseModel

from dsec.units import MIB, parse_size
from libdsec import DSecContainerRunArgs, Unsupported

# They tend a container's first process or its image's pull, and a sandbox needs neither.
_MEANINGLESS = {"init", "stop_grace_period", "tty", "stdin_open", "x-local", "x-default"}
_IDLE_COMMANDS = {"", "tail -f /dev/null", "sleep infinity"}


class DSecConfig(BaseModel, frozen=True, extra="forbid"):
    """Each field is that of `DSecContainerRunArgs`. Inspect needs them hashable."""

    container_image: str = "host"
    workspace: str | None = None
    toolkits: tuple[str, ...] = ()
    workdir: str | None = None
    init_user: str | None = None
    # Each is a name and a value.
    env: tuple[tuple[str, str], ...] = ()
    memory_limit_mb: float | None = None
    cpu_cores_limit: float | None = None
    disk_limit_mb: float | None = None
    network_rules: tuple[str, ...] = ()
    protect: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    project: str | None = None
    qos: str | None = None
    partition: str | None = None
    gpus: int | str | None = None


def run_args(config: object) -> DSecContainerRunArgs:
    if isinstance(config, DSecConfig):
        fields: dict[str, Any] = config.model_dump() | {"env": dict(config.env)}
        return DSecContainerRunArgs(**fields)
    if isinstance(config, ComposeConfig):
        return _from_compose(config)
    if config is None:
        return DSecContainerRunArgs()
    if not isinstance(config, str):
        raise Unsupported(f"the dsec sandbox takes no config of type {type(config).__name__}")
    if is_dockerfile(config):
        raise Unsupported(f"DSec builds no Dockerfile, such as {config}; name the built image")
    if is_compose_yaml(config) or (os.path.isfile(config) and config.endswith((".yaml", ".yml"))):
        return _from_compose(parse_compose_yaml(config))
    return DSecContainerRunArgs(container_image=config)


def _from_compose(compose: ComposeConfig) -> DSecContainerRunArgs:
    whole = compose.model_dump(exclude_none=True, by_alias=True)
    services = whole.pop("services")
    if len(services) != 1:
        raise Unsupported(f"the dsec sandbox takes one Compose service, not {', '.join(services)}")
    (service,) = services.values()
    if "${" in repr(service):
        raise Unsupported("the dsec sandbox fills in no ${VARIABLE} of a Compose file")
    command = service.pop("command", "")
    if (command if isinstance(command, str) else shlex.join(command)) not in _IDLE_COMMANDS:
        service["command"] = command
    if service.get("network_mode") in (None, "none", "bridge"):
        is_closed = service.pop("network_mode", None) == "none"
    memory, cpus = service.pop("mem_limit", None), service.pop("cpus", None)
    args = DSecContainerRunArgs(
        container_image=service.pop("image", ""),
        workdir=service.pop("working_dir", None),
        init_user=service.pop("user", None),
        env=_variables(service.pop("environment", {})),
        memory_limit_mb=None if memory is None else _bytes(memory) / MIB,
        cpu_cores_limit=None if cpus is None else float(cpus),
    )
    if left := sorted((whole.keys() | service.keys()) - _MEANINGLESS - {"version"}):
        raise Unsupported(f"the dsec sandbox does not support Compose's {', '.join(left)}")
    args.network_rules = {} if is_closed else {"*": True}
    return args


def _variables(given: dict[str, Any] | list[str]) -> dict[str, str]:
    """One without a value takes this process's, as in Compose."""
    if isinstance(given, list):
        pairs = (entry.partition("=") for entry in given)
        given = {name: value if has_value else None for name, has_value, value in pairs}
    found = {name: os.getenv(name) if text is None else text for name, text in given.items()}
    return {name: str(text) for name, text in found.items() if text is not None}


def _bytes(size: object) -> float:
    text = str(size).upper().removesuffix("B")
    if text[-1:] in ("K", "M", "G"):
        return float(text[:-1]) * parse_size(f"1{text[-1]}")
    return float(text)
