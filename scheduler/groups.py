"""Finding room for all the members of a group at once. `forming.py` has what happens next."""

from collections import Counter
from collections.abc import Iterable, Mapping
from heapq import heapify, heappop, heappush

from dsec.scheduler import room
from dsec.scheduler.model import Job, Needs, Node
from dsec.scheduler.room import Room

# For each kind of member, a node for each such member.
Packing = dict[Needs, list[Node]]


def members_of(job: Job) -> Counter[Needs]:
    if job.task_cpu_millis or job.task_memory_bytes:
        return Counter(map(job.needs_of, job.indices))
    return Counter({job.needs: len(job.indices)})


def could_ever_fit(job: Job, nodes: Iterable[Node]) -> bool:
    """Whether a pass would place the group on these nodes, were they empty."""
    rooms = {node: room.size_of(node.offer) for node in sorted(nodes, key=lambda node: node.name)}
    return pack(job.forming or members_of(job), rooms) is not None


def pack(members: Counter[Needs], rooms: Mapping[Node, Room]) -> Packing | None:
    """Spread them out if that works, and else fill one node after another."""
    packing = _pack(members, rooms, spread=True)
    return packing or (_pack(members, rooms, spread=False) if len(members) > 1 else None)


def largest_first(members: Counter[Needs]) -> list[Needs]:
    return sorted(members, key=lambda needs: (needs.memory_bytes, needs.cpu_millis), reverse=True)


def _pack(members: Counter[Needs], rooms: Mapping[Node, Room], *, spread: bool) -> Packing | None:
    left = {node: Counter(free) for node, free in rooms.items() if _may_use(members, node)}
    packing: Packing = {}
    for needs in largest_first(members):
        demand = room.demand_of(needs)
        slots = {node: room.copies(demand, free) for node, free in left.items()}
        if sum(slots.values()) < members[needs]:
            return None
        heap = [(-n if spread else 0, node.name, node) for node, n in slots.items() if n]
        heapify(heap)
        chosen = packing[needs] = []
        for _ in range(members[needs]):
            _, name, node = heappop(heap)
            chosen.append(node)
            room.add(left[node], demand, -1)
            slots[node] -= 1
            if slots[node]:
                heappush(heap, (-slots[node] if spread else 0, name, node))
    return packing


def _may_use(members: Counter[Needs], node: Node) -> bool:
    """They differ in size alone."""
    return next(iter(members)).allows(node.name, node.offer)
