"""Room on a node, as an amount in each of its pools. A task draws on two, and on its gres."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from dsec.link import Offer
from dsec.scheduler.model import WHOLE_GPU, Attempt, Needs, Node, count_gres
from dsec.spec import is_gpu

# A pool that is missing holds nothing. Amounts may be negative.
Room = Mapping[str, int]

# Any other pool is a generic resource, whose name has no space.
RESERVED_CPU = "reserved CPU"
RESERVED_MEMORY = "reserved memory"
SHARED_CPU = "shared CPU"
SHARED_MEMORY = "shared memory"
_CPU = (RESERVED_CPU, SHARED_CPU)


@lru_cache(maxsize=4096)
def demand_of(needs: Needs) -> Room:
    return {
        RESERVED_CPU if needs.reserves_cpus else SHARED_CPU: needs.cpu_millis,
        SHARED_MEMORY if needs.shared else RESERVED_MEMORY: needs.memory_bytes,
        **gres_of(needs.gres, needs.gpu_millis),
    }


def gres_of(gres: Iterable[tuple[str, int]], gpu_millis: int = WHOLE_GPU) -> Room:
    """GPUs are counted in thousandths, since they can be shared."""
    return count_gres((name, count * (gpu_millis if is_gpu(name) else 1)) for name, count in gres)


def held_by(attempt: Attempt) -> Room:
    demand = demand_of(attempt.needs)
    if attempt.holds_cpus:
        return demand
    freed = (*_CPU, SHARED_MEMORY) if attempt.displaced else _CPU
    return {pool: amount for pool, amount in demand.items() if pool not in freed}


def freed_by_preempting(room: Room) -> Room:
    """The part of an interactive task's room that it gives up while it is preempted."""
    return {pool: room[pool] for pool in (*_CPU, SHARED_MEMORY) if pool in room}


def size_of(node: Node) -> Room:
    if node.size is None or node.size[0] is not node.offer:
        node.size = node.offer, _size_of(node.offer)
    return node.size[1]


def _size_of(offer: Offer) -> Room:
    return {
        RESERVED_CPU: offer.cpu_millis,
        RESERVED_MEMORY: offer.memory_bytes,
        SHARED_CPU: int(offer.cpu_millis * offer.cpu_overcommit),
        SHARED_MEMORY: int(offer.memory_bytes * offer.memory_overcommit),
        **gres_of(offer.gres.items()),
    }


def free_on(node: Node) -> Counter[str]:
    room = Counter(size_of(node))
    room[RESERVED_CPU] -= node.used.cpu_millis
    room[RESERVED_MEMORY] = node.reservable_memory_bytes - node.used.memory_bytes
    room[SHARED_CPU] -= node.shared.cpu_millis
    room[SHARED_MEMORY] -= node.shared.memory_bytes
    add(room, node.gres_used, -1)
    return room


def has_room(node: Node, needs: Needs) -> bool:
    """What `free_on` would say, at a fraction of its cost."""
    if needs.gres:
        return copies(demand_of(needs), free_on(node)) > 0
    if not needs.shared:
        return (
            node.used.cpu_millis + needs.cpu_millis <= node.offer.cpu_millis
            and node.used.memory_bytes + needs.memory_bytes <= node.reservable_memory_bytes
        )
    cpu_millis, memory_bytes = needs.capacity(node.offer)
    taken = node.used if needs.latency_sensitive else node.shared
    return (
        taken.cpu_millis + needs.cpu_millis <= cpu_millis
        and node.shared.memory_bytes + needs.memory_bytes <= memory_bytes
    )


def copies(demand: Room, room: Room) -> int:
    """How many times the demand fits."""
    return max(min([room.get(pool, 0) // amount for pool, amount in demand.items()]), 0)


def add(room: Counter[str], more: Room, times: int = 1) -> None:
    for pool, amount in more.items():
        room[pool] += times * amount
