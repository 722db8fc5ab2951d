"""What `--export` passes from the submitter's environment to a task."""

import os
import re
from collections.abc import Callable, Mapping

from dsec.errors import InvalidRequest
from libdsec.submission import values

# The cluster's credential, and all that describes the job from which this one is submitted.
_WITHHELD = re.compile(
    r"DSEC_(TOKEN|ATTEMPT|INPUT|RESULT)|SLURM_JWT|SLURMD_NODENAME|(DSEC|SLURM)_("
    r"JOBID|(JOB|ARRAY|STEP|SUBMIT|CPUS|MEM_PER|TASK|TASKS|TRES)_\w+|STEPID|NODELIST|NODEID|NNODES"
    r"|NTASKS\w*|NPROCS|PROCID|LOCALID|GTIDS|RESTART_COUNT|CLUSTER_NAME|EXPORT_ENV|OPEN_MODE)"
)
# Without ALL, Slurm takes the variables of a fresh login. These stand in for them.
_LOGIN_NAMES = ("HOME", "USER", "LOGNAME", "SHELL")
_LOGIN_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ITEM = r"""(?:[^,'"]|'[^']*'|"[^"]*"|['"])+"""


def exported(value: object, *, sealed: bool, warn: Callable[[str], None]) -> dict[str, str]:
    """A host job's whole environment, or what a sealed job adds to its image's."""
    keyword, named = _parse(value)
    if keyword == "ALL" and sealed:
        warn("--export: ALL adds nothing to a sealed job, which gets only the variables named")
    environment = {} if sealed else _inherited(keyword, warn)
    for name, given in named.items():
        if given is not None:
            environment[name] = given
        elif name in os.environ:
            environment[name] = _own_value(name)
        else:
            warn(f"--export: {name} is not set, so the job won't have it")
    return environment


def _parse(value: object) -> tuple[str | None, dict[str, str | None]]:
    """ALL, NONE or NIL if one is there, and the variables. None takes the submitter's value."""
    if isinstance(value, Mapping):
        return None, {_name(key): values.text(item) for key, item in value.items()}
    if isinstance(value, str):
        items = [_unquoted(item) for item in re.findall(_ITEM, values.filled(value))]
    else:
        items = [values.filled(item) for item in values.several(value)]
    keywords = set()
    named: dict[str, str | None] = {}
    for item in items:
        name, equals, given = item.partition("=")
        if item.upper() in ("ALL", "NONE", "NIL"):
            keywords.add(item.upper())
        else:
            named[_name(name.strip())] = given if equals else None
    if len(keywords) > 1:
        raise InvalidRequest(f"{' and '.join(sorted(keywords))} exclude each other")
    return next(iter(keywords), None), named


def _unquoted(item: str) -> str:
    return item[1:-1] if len(item) > 1 and item[0] == item[-1] and item[0] in "'\"" else item


def _name(value: object) -> str:
    if not (name := values.text(value)) or "=" in name:
        raise InvalidRequest(f"{name!r} is not the name of a variable")
    return name


def _inherited(keyword: str | None, warn: Callable[[str], None]) -> dict[str, str]:
    if keyword == "NIL":
        return {}
    if keyword == "ALL":
        environment = {}
        names = [name for name in os.environ if name and not _WITHHELD.fullmatch(name)]
    else:
        environment = {"PATH": _LOGIN_PATH}
        names = [name for name in _LOGIN_NAMES if name in os.environ]
    for name in names:
        try:
            environment[_name(name)] = _own_value(name)
        except InvalidRequest:
            warn(f"the job won't have the variable {name}, which is not valid UTF-8")
    return environment


def _own_value(name: str) -> str:
    try:
        # From the bytes, so that the task gets the same ones whatever the locale is here.
        return os.fsencode(os.environ[name]).decode()
    except UnicodeDecodeError:
        raise InvalidRequest(f"the value of {name} is not valid UTF-8") from None
