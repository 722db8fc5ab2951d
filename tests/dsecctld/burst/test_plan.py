import pytest

from dsec.config import Config, Partition
from dsec.config.burst import Pool
from dsec.dsecctld.burst.plan import Plan
from dsec.scheduler import nodes
from dsec.scheduler.policy import Project
from dsec.scheduler.projects import on_projects
from tests.scheduler.world import World


class Site(World):
    """One node of its own with 10 CPUs, and a pool of four with 5 each."""

    def __init__(self, up=0, own=True, config=None, **settings):
        super().__init__()
        self.pool, self.config = Pool(**settings), config or Config()
        if own:
            self.join("own", cpus=10, gib=100)
        self.members = [f"b{number}" for number in range(1, 5)]
        for name in self.members:
            self.join(name, cpus=5, gib=50, features=("pool",))
        for name in self.members[up:]:
            nodes.on_disconnected(self.cluster, name)

    def plan(self, has_builds=False):
        """The names that are needed, and those that are surplus."""
        self.run()
        members = [self.cluster.nodes[name] for name in self.members]
        serving = {node: self.pool for node in members if node.connected and not node.retiring}
        spare = {node: self.pool for node in members if node not in serving}
        plan = Plan(self.cluster, self.config, serving, spare, has_builds)
        return tuple(" ".join(sorted(n.name for n in each)) for each in (plan.needed, plan.surplus))


@pytest.mark.parametrize(
    ("tasks", "needed"),
    [(0, ""), (8, ""), (9, "b1"), (15, "b1"), (16, "b1 b2"), (9999, "b1 b2 b3 b4")],
)
def test_a_partition_grows_above_80_percent_and_by_as_much_as_waits(tasks, needed):
    site = Site()
    if tasks:
        site.submit(tasks)
    assert site.plan() == (needed, "")


def test_memory_and_overcommitted_limits_count_as_use():
    site = Site()
    site.submit(gib=81)
    assert site.plan() == ("b1", "")
    site = Site()
    site.create(3, cpus=3)
    assert site.plan() == ("b1", "")


@pytest.mark.parametrize(
    "job",
    [
        {"hold": True},
        {"throttle": 10},
        {"begin_at": 99},
        {"cpus": 10},
        {"needs": {"nodelist": frozenset(["own"])}},
    ],
)
def test_no_node_is_started_for_tasks_that_it_would_not_run(job):
    site = Site(grow_above=1)
    site.submit(100, **job)
    assert site.plan() == ("", "")


def test_a_quota_bounds_the_growth():
    site = Site(grow_above=1)
    on_projects(site.cluster, {"default": Project(sandboxes=17)})
    site.submit(100)
    site.submit(100)
    assert site.plan() == ("b1 b2", "")


def test_a_task_gets_the_node_that_it_asks_for_and_a_group_all_that_it_needs():
    site = Site()
    site.submit(needs={"nodelist": frozenset(["b3"])})
    assert site.plan() == ("b3", "")
    site = Site(own=False)
    site.create(8, group_size=8)
    assert site.plan() == ("b1 b2", "")


def test_use_of_another_partition_starts_nothing():
    partitions = {"here": Partition(nodes="own"), "there": Partition(nodes="b[1-4]")}
    site = Site(config=Config(partitions=partitions))
    site.submit(50, needs={"partition_nodes": frozenset(["own"])})
    assert site.plan() == ("", "")


def test_an_import_gets_a_node_only_where_there_is_none():
    assert Site(own=False).plan(has_builds=True) == ("b1", "")
    assert Site().plan(has_builds=True) == ("", "")


def test_the_minimum_is_started_and_kept():
    assert Site(min_nodes=2).plan() == ("b1 b2", "")
    assert Site(up=3, min_nodes=2).plan() == ("", "b3")


@pytest.mark.parametrize(("own_tasks", "surplus"), [(0, "b1 b2"), (8, "b1 b2"), (9, "b2")])
def test_empty_nodes_go_unless_they_would_be_started_again(own_tasks, surplus):
    site = Site(up=2)
    if own_tasks:
        site.submit(own_tasks, needs={"nodelist": frozenset(["own"])})
    assert site.plan() == ("", surplus)


@pytest.mark.parametrize(("own_tasks", "surplus"), [(5, "b1"), (6, "")])
def test_a_node_with_tasks_is_drained_only_well_below_the_threshold(own_tasks, surplus):
    site = Site(up=1)
    site.submit(needs={"constraint": "pool"})
    site.submit(own_tasks, needs={"nodelist": frozenset(["own"])})
    assert site.plan() == ("", surplus)


def test_the_only_node_stays_while_it_has_a_task_and_is_replaced_when_it_must_go():
    site = Site(up=1, own=False)
    site.submit()
    assert site.plan() == ("", "")
    nodes.on_retiring(site.cluster, "b1", True)
    site.members.remove("b1")
    assert site.plan() == ("b2", "")
