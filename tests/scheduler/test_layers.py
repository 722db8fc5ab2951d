from collections import Counter

import pytest

from dsec.link import MAX_WARM_LAYERS, mark_of
from dsec.scheduler.layers import StackLayers
from tests.scheduler.world import World


def nodes(count, **warm):
    world = World()
    for number in range(count):
        world.join(f"n{number}", cpus=8, gib=64)
    for name, layers in warm.items():
        world.beat(name, warm_layers=tuple(map(mark_of, layers)))
    return world


def placed_on(world, layers, count=1):
    known = StackLayers(1)
    known.note(0, layers)
    world.submit(count, layers=known)
    return Counter(attempt.node.name for attempt in world.place())


@pytest.mark.parametrize("count", [3, 160])
def test_a_task_goes_to_the_node_that_holds_most_of_its_layers(count):
    world = nodes(count, n1=["base"], n2=["base", "top"])
    world.beat("n2")
    assert placed_on(world, ["base", "top"]) == {"n2": 1}


def test_a_burst_spreads_once_the_warm_node_is_a_quarter_busier():
    assert placed_on(nodes(3, n2=["top"]), ["top"], count=11) == {"n0": 3, "n1": 3, "n2": 5}


def test_a_node_that_has_dropped_a_layer_is_no_longer_preferred():
    world = nodes(2, n1=["top"])
    world.beat("n1", warm_layers=())
    assert placed_on(world, ["top"]) == {"n0": 1}


def test_only_so_many_layers_are_kept_of_a_node():
    world = nodes(1, n0=map(str, range(2 * MAX_WARM_LAYERS)))
    assert len(world.cluster.nodes["n0"].layers) == MAX_WARM_LAYERS
