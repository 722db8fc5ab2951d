"""Making room for a job that may preempt, during one pass.

Nothing remembers for whom a victim is leaving. Each pass promises the room that is about to be free
to the preemptors in their order, and takes new victims only for the tasks that are left. So no room
is made twice, nor taken by others in the grace time, whatever is cancelled or restarted meanwhile.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from dsec.scheduler import groups, room, sharing, victims
from dsec.scheduler.choosing import cheapest
from dsec.scheduler.claims import Claims
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import Decision
from dsec.scheduler.lanes import Lane
from dsec.scheduler.model import Attempt, Job, Needs, Node
from dsec.scheduler.quotas import Quotas, amounts_of
from dsec.scheduler.room import Room


@dataclass(slots=True)
class _Search:
    """For tasks of one size and QoS. Nodes drop out as they prove to be of no use."""

    demand: Room
    qos: list[str]
    # Those that may have room without new victims, and those that may with them.
    roomy: list[Node]
    others: list[Node]
    # The victims that a node would cost, as of what it lacked then.
    offers: dict[Node, tuple[Room, list[Attempt] | None]] = field(default_factory=dict)


class Preemption:
    def __init__(self, cluster: Cluster, claims: Claims, quotas: Quotas) -> None:
        self._cluster = cluster
        self._claims = claims
        self._quotas = quotas
        self._searches: dict[tuple[Lane, Needs, str, bool], _Search] = {}
        self._candidates: dict[object, victims.Candidates] = {}
        self._leaving: dict[Node, Counter[str]] = {}
        self._taken: set[Attempt] = set()

    def is_possible(self, job: Job) -> bool:
        cluster = self._cluster
        return any(cluster.preemptable[qos] for qos in cluster.policy.victims_of(job.qos))

    def make_room(self, job: Job, lane: Lane) -> tuple[list[Decision], bool]:
        """Also says whether room is on its way for every task that the job could start."""
        if job.needs.shared and self._soon_takes(job.needs_of(job.ready.first), lane):
            return [], False
        decisions: list[Decision] = []
        for tasks in _starts(job):
            amounts = amounts_of(tasks)
            if self._quotas.excess(job, amounts):
                break
            chosen = self._promise(job, lane, tasks)
            if chosen is None:
                return decisions, False
            self._quotas.keep(job, amounts)
            decisions += [d for victim in chosen for d in victims.preempt(self._cluster, victim)]
        return decisions, True

    def _promise(self, job: Job, lane: Lane, tasks: Counter[Needs]) -> list[Attempt] | None:
        """Room for all of them, or for none. Returns the new victims."""
        promises: list[tuple[Node, Room, list[Attempt]]] = []
        for needs in groups.largest_first(tasks):
            search = self._search(job, lane, needs)
            for _ in range(tasks[needs]):
                if found := self._find(search):
                    promises.append((found[0], search.demand, found[1]))
                    self._book(*promises[-1], times=1)
                    continue
                for promise in promises:
                    self._book(*promise, times=-1)
                if promises:
                    self._searches.clear()
                    self._candidates.clear()
                return None
        return [victim for _, _, chosen in promises for victim in chosen]

    def _soon_takes(self, needs: Needs, lane: Lane) -> bool:
        """A node has the room, and only wants to finish some starts first."""
        return any(
            not node.pressure
            and not sharing.takes_more(node)
            and room.copies(room.demand_of(needs), self._claims.spare(node))
            for node in lane.nodes
        )

    def _search(self, job: Job, lane: Lane, needs: Needs) -> _Search:
        key = lane, needs, job.qos, job.next_group is None
        if key not in self._searches:
            # What a node has placed ahead is being recalled, and may free enough by itself.
            nodes = [
                node
                for node in lane.nodes
                if not (needs.shared and node.pressure)
                and not (node.has_backlog and node.used_short.cpu_millis)
                and (node.leaving or node.preemptable or job.next_group)
            ]
            roomy = [node for node in nodes if node.leaving or job.next_group]
            others = [node for node in nodes if not node.catching_up]
            qos = self._cluster.policy.victims_of(job.qos)
            self._searches[key] = _Search(room.demand_of(needs), qos, roomy, others)
        return self._searches[key]

    def _find(self, search: _Search) -> tuple[Node, list[Attempt]] | None:
        while search.roomy:
            if not self._lack(search.roomy[-1], search.demand):
                return search.roomy[-1], []
            search.roomy.pop()
        node = cheapest(search.others, lambda n: self._cost(search, n), self._cluster.random)
        if node is None:
            return None
        search.roomy.append(node)
        return node, search.offers.pop(node)[1] or []

    def _cost(self, search: _Search, node: Node) -> tuple[int, int, float] | None:
        lack = self._lack(node, search.demand)
        lacked, chosen = search.offers.get(node, (None, None))
        if lacked != lack or not self._taken.isdisjoint(chosen or ()):
            chosen = self._choose(node, lack, search.qos) if lack else []
            search.offers[node] = lack, chosen
        if chosen is None:
            return None
        policy, now = self._cluster.policy, self._cluster.now
        highest = max((policy.qos_named(victim.job.qos).priority for victim in chosen), default=-1)
        return highest, len(chosen), sum(victims.cost_of(victim, now) for victim in chosen)

    def _choose(self, node: Node, lack: Room, qos: list[str]) -> list[Attempt] | None:
        if not all(node.preemptable.get(pool) for pool in lack):
            return None
        key = node, tuple(lack), tuple(qos)
        if key not in self._candidates:
            cluster = self._cluster
            holders = {a: None for pool in lack for a in node.preemptable[pool].values()}
            among = victims.candidates(holders, qos, cluster.now)
            self._candidates[key] = victims.Candidates(among, cluster.policy, cluster.now)
        return self._candidates[key].choose(lack, self._taken)

    def _lack(self, node: Node, demand: Room) -> Room:
        spare, leaving = self._claims.spare(node), self._leaving_on(node)
        short = {pool: amount - spare[pool] - leaving[pool] for pool, amount in demand.items()}
        return {pool: amount for pool, amount in short.items() if amount > 0}

    def _leaving_on(self, node: Node) -> Counter[str]:
        if node not in self._leaving:
            self._leaving[node] = Counter()
            for attempt in node.leaving.values():
                room.add(self._leaving[node], victims.freed_by(attempt))
        return self._leaving[node]

    def _book(self, node: Node, demand: Room, chosen: list[Attempt], times: int) -> None:
        self._claims.promise(node, demand, times)
        for victim in chosen:
            room.add(self._leaving_on(node), victims.freed_by(victim), times)
            (self._taken.add if times > 0 else self._taken.remove)(victim)


def _starts(job: Job) -> Iterator[Counter[Needs]]:
    """Each task that the job could start, or each group."""
    if job.next_group:
        return (group.members for group in groups.ready_groups(job))
    return (Counter([job.needs_of(index)]) for index in islice(job.ready, job.startable))
