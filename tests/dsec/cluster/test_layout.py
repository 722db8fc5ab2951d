import pytest

from dsec.cluster.layout import Size, daemon_flags, plan, remember, remembered
from dsec.errors import InvalidRequest
from dsec.home import Home
from dsec.units import GIB

SMALL, LARGE = Size(1, GIB), Size(8, 16 * GIB)
BEFORE = {"node1": SMALL, "node2": LARGE, "node3": LARGE}


def test_a_first_cluster_is_one_node_that_measures_the_machine_itself():
    assert plan({}, None, Size(), running=[], busy=[]) == {"node1": Size()}
    assert daemon_flags(Size(), node_count=1) == []


def test_a_flag_changes_only_what_it_names_and_only_in_stopped_nodes():
    planned = plan(BEFORE, None, Size(cpus=2), running=["node2"], busy=[])
    assert planned == {"node1": Size(2, GIB), "node2": LARGE, "node3": Size(2, 16 * GIB)}


@pytest.mark.parametrize(("running", "busy"), [(["node3"], []), ([], ["node3"])])
def test_a_smaller_count_drops_no_node_that_runs_or_has_sandboxes(running, busy):
    assert list(plan(BEFORE, 1, Size(), running, busy)) == ["node1", "node3"]


def test_many_nodes_still_get_a_whole_cpu_each():
    assert daemon_flags(Size(memory_bytes=GIB), 10**6) == ["--cpus", "1.000", "--mem", "1048576K"]


def test_a_damaged_record_is_named_with_the_way_out(tmp_path):
    home = Home(tmp_path)
    remember(home, BEFORE)
    assert remembered(home) == BEFORE
    (tmp_path / "nodes.json").write_text("{")
    with pytest.raises(InvalidRequest, match=r"nodes\.json.*remove it"):
        remembered(home)
