"""Which of the pools' nodes are needed as things stand. It does no I/O and reads no clock."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import islice

from dsec.config import Config
from dsec.config.burst import Pool
from dsec.scheduler import room
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.model import Job, Needs, Node
from dsec.scheduler.quotas import Quotas, wanted_by

# Of each queue. This bounds a round's cost; more nodes follow once these jobs have started.
_MAX_JOBS = 1000
# A node that has tasks goes only well below the use at which it would be started again.
_BUSY_MARGIN = 0.75
_POOLS = room.RESERVED_CPU, room.RESERVED_MEMORY, room.SHARED_CPU, room.SHARED_MEMORY


class Plan:
    """`serving` take tasks. `spare` could be made to, and come in the order of choice."""

    def __init__(
        self,
        cluster: Cluster,
        config: Config,
        serving: Mapping[Node, Pool],
        spare: Mapping[Node, Pool],
        has_builds: bool,
    ) -> None:
        self._cluster, self._serving, self._spare = cluster, serving, spare
        # Those of `spare` that should serve, and those of `serving` that need not.
        self.needed: set[Node] = set()
        self.surplus: set[Node] = set()
        self._awaited: set[Node] = set()
        self._meet_queue()
        self._meet_minimum()
        if has_builds and not (self.needed or any(n.usable for n in cluster.nodes.values())):
            self.needed.update(islice(spare, 1))
        uses = [
            _Use([n for n in cluster.nodes.values() if names is None or n.name in names])
            for names in {partition.node_names for partition in config.partitions.values()}
        ]
        self._meet_use(uses)
        self._find_surplus(uses, has_builds)

    def _meet_queue(self) -> None:
        """Packs the tasks that wait onto spare nodes."""
        free = {node: Counter(room.size_of(node)) for node in self._spare}
        takers: dict[Needs, list[Node]] = {}
        quotas = Quotas()
        for queue in self._cluster.lanes.current():
            for job in islice(queue.jobs, _MAX_JOBS):
                if not (turns := _turns_within_quota(job, quotas)):
                    continue
                group = job.next_group
                members = group.members if group else {job.needs_of(job.ready.first): 1}
                for needs, count in members.items():
                    if needs not in takers:
                        takers[needs] = _takers(needs, self._spare)
                        self._awaited.update(_takers(needs, self._serving))
                    self._pack(room.demand_of(needs), turns * count, takers[needs], free)

    def _pack(
        self, demand: room.Room, count: int, nodes: list[Node], free: dict[Node, Counter[str]]
    ) -> None:
        while count and nodes:
            if taken := min(room.copies(demand, free[nodes[0]]), count):
                room.add(free[nodes[0]], demand, -taken)
                self.needed.add(nodes[0])
                count -= taken
            else:
                del nodes[0]

    def _meet_minimum(self) -> None:
        counts = Counter(pool for node, pool in self._serving.items() if node.usable)
        counts.update(self._spare[node] for node in self.needed)
        for node, pool in self._spare.items():
            if counts[pool] < pool.min_nodes and node not in self.needed:
                self.needed.add(node)
                counts[pool] += 1

    def _meet_use(self, uses: list["_Use"]) -> None:
        for node in self.needed:
            for use in uses:
                use.count(node, 1)
        for node, pool in self._spare.items():
            if node not in self.needed and any(u.passes(pool.grow_above, node) for u in uses):
                self.needed.add(node)
                for use in uses:
                    use.count(node, 1)

    def _find_surplus(self, uses: list["_Use"], has_builds: bool) -> None:
        for node in self.needed:  # No node goes for the sake of one that has yet to come.
            for use in uses:
                use.count(node, -1)
        counts = Counter(pool for node, pool in self._serving.items() if node.usable)
        # The emptiest first, and of those the last.
        for node in sorted(self._serving, key=lambda node: -len(node.attempts))[::-1]:
            pool = self._serving[node]
            if not node.usable:
                self.surplus.add(node)
            elif not (has_builds or node in self._awaited or counts[pool] <= pool.min_nodes):
                most = pool.grow_above * (_BUSY_MARGIN if node.attempts else 1)
                for use in uses:
                    use.count(node, -1)
                if any(use.passes(most, node) for use in uses):
                    for use in uses:
                        use.count(node, 1)
                else:
                    self.surplus.add(node)
                    counts[pool] -= 1


class _Use:
    """How much of one partition is taken. Work on a pool's draining nodes counts; they don't."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = set(nodes)
        self._size: Counter[str] = Counter()
        self._taken: Counter[str] = Counter()
        for node in nodes:
            if node.usable:
                self.count(node, 1)
            if node.attempts and (node.usable or (node.connected and node.retiring)):
                size, free = room.size_of(node), room.free_on(node)
                self._taken.update({pool: size[pool] - max(free[pool], 0) for pool in _POOLS})

    def count(self, node: Node, times: int) -> None:
        if node in self._nodes:
            room.add(self._size, room.size_of(node), times)

    def passes(self, part: float, node: Node) -> bool:
        """Only if the node is one of its own."""
        return node in self._nodes and any(self._taken[p] > part * self._size[p] for p in _POOLS)


def _takers(needs: Needs, nodes: Collection[Node]) -> list[Node]:
    return [n for n in nodes if needs.allows(n.name, n.offer) and needs.fits(n.offer)]


def _turns_within_quota(job: Job, quotas: Quotas) -> int:
    """How many tasks, or groups, the job would start, given nodes."""
    turns = job.startable // job.group_size
    if job.account.limited:
        tasks, cpu_millis, memory_bytes = wanted_by(job)

        def amounts(count: int) -> tuple[int, int, int]:
            return count * tasks, count * cpu_millis, count * memory_bytes

        counts = range(1, turns + 1)
        turns = bisect_left(counts, True, key=lambda n: bool(quotas.excess(job, amounts(n))))
        quotas.keep(job, amounts(turns))
    return turns
