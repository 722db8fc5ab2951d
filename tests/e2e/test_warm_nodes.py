"""Two nodes say which layers they hold, and tasks follow them."""

import os

from dsec.units import MIB
from libdsec import DSecContainerRunArgs
from libdsec.sync import DSecClient
from tests.support.waiting import wait_until


def test_tasks_prefer_the_node_that_holds_their_layers_and_dinfo_counts_them(new_cluster):
    cluster = new_cluster(nodes=2, config='[node]\nlayer_cache_bytes = "1G"\n')
    (cluster.folder / "kit/opt").mkdir(parents=True)
    (cluster.folder / "kit/opt/data").write_bytes(os.urandom(2 * MIB))
    cluster.run("dimage pack kit kit")
    reading = "--image host --toolkit kit:latest --wrap 'wc -c </opt/data; cat /opt/data | cksum'"
    assert cluster.finish(f"--nodelist node2 {reading}")["state"] == "COMPLETED"

    wait_until(lambda: cluster.json("dctl show node2 --json")["cached_bytes"] >= 2 * MIB)
    cold, warm = cluster.json("dinfo --json")
    assert cold["fetched_bytes"] < MIB < warm["fetched_bytes"] < 3 * MIB
    assert cold["cache_bound_bytes"] == warm["cache_bound_bytes"] == 1024 * MIB
    assert " 2M/1G " in cluster.output("dinfo")
    assert "2M of 1G" in cluster.output("dctl show node2")

    # Of two idle nodes, the first by name gets a task that neither has layers for.
    assert cluster.finish("--image host --wrap true")["node"] == "node1"
    assert cluster.finish(reading)["node"] == "node2"
    with DSecClient(cluster.url) as client:
        args = DSecContainerRunArgs(toolkits=["kit:latest"])
        with client.run_container(args) as sandbox:
            assert cluster.json(f"dctl show {sandbox.id} --json")["node"] == "node2"

    # A new controller learns the nodes' layers again, and a waiting job's from its first task.
    job = cluster.submit(f"--hold --array 0-1%1 {reading}")
    cluster.run("dctl drain node1")
    cluster.kill("dsecctld")
    cluster.up()
    cluster.run(f"dctl release {job}_0")
    cluster.wait_for_state(f"{job}_0", "COMPLETED")
    cluster.run(f"dctl undrain node1; dctl release {job}_1")
    assert [task["node"] for task in cluster.wait(job)] == ["node2", "node2"]
