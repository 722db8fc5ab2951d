"""The room that one pass keeps for those who wait, from all that comes behind them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from dsec.scheduler import room
from dsec.scheduler.backfill import Claim, Plan
from dsec.scheduler.model import Node
from dsec.scheduler.room import Room


class Claims:
    def __init__(self) -> None:
        # A job that waits claims every node that it could use. What it asks, and for how many.
        self._wishes: dict[Node, list[tuple[Room, int]]] = defaultdict(list)
        # A job that preempts is promised room on certain nodes.
        self.promised: dict[Node, Counter[str]] = {}
        # These take nothing more that reserves no memory.
        self.resting: set[Node] = set()

    def concern(self, node: Node, demand: Room) -> bool:
        """Whether anyone waits there for a pool that the demand draws on."""
        if node in self.promised and not demand.keys().isdisjoint(self.promised[node]):
            return True
        wishes = self._wishes.get(node)
        return wishes is not None and any(not demand.keys().isdisjoint(w) for w, _ in wishes)

    def add(self, nodes: Iterable[Node], demand: Room, tasks: int) -> None:
        wish = demand, tasks
        for node in nodes:
            self._wishes[node].append(wish)

    def promise(self, node: Node, demand: Room, times: int = 1) -> None:
        room.add(self.promised.setdefault(node, Counter()), demand, times)

    def without(self, node: Node, passed_over: Callable[[Room], bool]) -> "Claims":
        """A copy for this node alone, less the wishes with such a demand. Promises stand."""
        rest = Claims()
        rest.promised = self.promised
        rest._wishes[node] = [w for w in self._wishes.get(node, ()) if not passed_over(w[0])]
        return rest

    def spare(self, node: Node) -> Counter[str]:
        """What would be free if everyone who waits got all that they could use of the node."""
        free = self._unpromised(node)
        for claim in self._on(node):
            room.add(free, claim.demand, -claim.tasks)
        return free

    def admit(self, node: Node, demand: Room, until: float) -> bool:
        """Whether a task that has room there may take it, until its time limit."""
        if not self.concern(node, demand):
            return True
        if node in self.promised and not room.copies(demand, self._unpromised(node)):
            return False
        if node.plan is None:
            if room.copies(demand, self.spare(node)):
                return True
            node.plan = Plan(node)
        return node.plan.admits(self._on(node), demand, until)

    def _unpromised(self, node: Node) -> Counter[str]:
        free = room.free_on(node)
        room.add(free, self.promised.get(node, {}), -1)
        return free

    def _on(self, node: Node) -> Iterator[Claim]:
        size = room.size_of(node)
        for demand, tasks in self._wishes.get(node, ()):
            if most := room.copies(demand, size):
                yield Claim(demand, min(tasks, most))
