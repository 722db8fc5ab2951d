"""Checks a job's nice value, partitions and time limit, and fills in the defaults."""

from dsec.config import Config
from dsec.dsecctld.identity import Principal
from dsec.errors import InvalidRequest, PermissionDenied
from dsec.units import format_duration


def check_nice(nice: int, principal: Principal) -> None:
    if nice < 0 and not principal.is_admin:
        raise PermissionDenied("only the cluster's owner and root may give a negative nice value")


def vet_partitions(names: tuple[str, ...], config: Config) -> tuple[str, ...]:
    for name in names:
        if name not in config.partitions:
            raise InvalidRequest(
                f"there is no partition {name!r}; this cluster has {', '.join(config.partitions)}."
                " Choose one with -p, or drop the flag or its #SBATCH line"
            )
    return tuple(dict.fromkeys(names)) or (config.default_partition,)


def time_limit_or_default(asked_s: int | None, partitions: tuple[str, ...], config: Config) -> int:
    """The default is one that each of the partitions allows."""
    if asked_s is not None:
        return asked_s
    limits_s = (
        config.defaults.time_limit_s,
        *(config.partitions[p].max_time_s for p in partitions),
    )
    return min(filter(None, limits_s), default=0)


def longest(time_limits_s: list[int]) -> int:
    return 0 if 0 in time_limits_s else max(time_limits_s)


def allowing(time_limit_s: int, partitions: tuple[str, ...], config: Config) -> tuple[str, ...]:
    """Those of the partitions that the config has, and that allow so long a task."""
    return tuple(
        name
        for name in partitions
        if (partition := config.partitions.get(name))
        and (not partition.max_time_s or 0 < time_limit_s <= partition.max_time_s)
    )


def check_time_limit(time_limit_s: int, partitions: tuple[str, ...], config: Config) -> None:
    if not allowing(time_limit_s, partitions, config):
        vet_partitions(partitions, config)
        name = max(partitions, key=lambda name: config.partitions[name].max_time_s)
        asked = format_duration(time_limit_s) if time_limit_s else "unlimited"
        raise InvalidRequest(
            f"the time limit is {asked}, and partition {name} allows"
            f" {format_duration(config.partitions[name].max_time_s)} at most; set a limit with -t"
        )


def why_barred(time_limit_s: int, partitions: tuple[str, ...], config: Config) -> str:
    """The reason for which such a task waits, or nothing if one of the partitions takes it."""
    if allowing(time_limit_s, partitions, config):
        return ""
    return "PartitionTimeLimit" if config.partitions.keys() & partitions else "PartitionConfig"


def nodes_in(partitions: tuple[str, ...], config: Config) -> frozenset[str] | None:
    """None for all."""
    sets = [config.partitions[name].node_names for name in partitions]
    if len(sets) == 1:
        return sets[0]
    return None if None in sets else frozenset().union(*filter(None, sets))


def partition_on(node: str, partitions: tuple[str, ...], time_limit_s: int, config: Config) -> str:
    """The one in which a task on this node runs. After a change, it may be none of the job's."""
    for name in (*allowing(time_limit_s, partitions, config), *config.partitions):
        names = config.partitions[name].node_names
        if names is None or node in names:
            return name
    return partitions[0]
