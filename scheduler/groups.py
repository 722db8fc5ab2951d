"""Finding room for all the members of a group at once. `forming.py` has what happens next."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from heapq import heapify, heappop, heappush

from dsec.indices import IndexSet
from dsec.scheduler import room
from dsec.scheduler.model import Group, Job, Needs, Node
from dsec.scheduler.room import Room

# For each kind of member, a node for each such member.
Packing = dict[Needs, list[Node]]


def group_of(job: Job, index: int) -> range:
    start = index - index % job.group_size
    return range(start, start + job.group_size)


def with_their_groups(job: Job, indices: IndexSet) -> IndexSet:
    if job.group_size == 1:
        return indices
    groups = {group_of(job, index) for index in indices}
    return IndexSet(index for group in groups for index in group)


def members_of(job: Job, indices: range) -> Counter[Needs]:
    if job.task_cpu_millis or job.task_memory_bytes:
        return Counter(map(job.needs_of, indices))
    return Counter({job.needs: len(indices)})


def ready_groups(job: Job) -> Iterator[Group]:
    size, known = job.group_size, job.next_group
    for run in job.ready.runs():
        for start in range(run.start + -run.start % size, run.stop - size + 1, size):
            indices = range(start, start + size)
            if known and known.indices == indices:
                yield known
            else:
                yield Group(indices, members_of(job, indices))


def could_ever_fit(members: Counter[Needs], nodes: Iterable[Node]) -> bool:
    """Whether a pass would place the group on these nodes, were they empty."""
    return pack(members, {node: room.size_of(node) for node in nodes}) is not None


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
