"""Who goes first on a busy cluster, who makes room, and what of that outlasts a kill."""

import pytest

from libdsec import DSecContainerRunArgs, State
from libdsec.sync import DSecClient
from tests.support.waiting import wait_until

pytestmark = pytest.mark.kernel

SWEEP = "--image host --bind .:/here -a 1-32000"


def lines(cluster, name="starts"):
    path = cluster.folder / name
    return path.read_text().split() if path.exists() else []


def reasons(cluster, job):
    return cluster.output(f"dq -h -j {job} -o %r").split()


def restart_controller(cluster):
    cluster.kill("dsecctld")
    cluster.up()


def test_a_high_job_behind_32000_tasks_starts_in_the_next_free_slot(cluster):
    """The order is kept outside DSec. Each task of the sweep runs until it is told to end."""
    script = "i=$DSEC_ARRAY_TASK_ID; echo $i >> /here/starts\n"
    script += "until [ -e /here/go$i ]; do sleep 0.02; done"
    cluster.submit(f"{SWEEP} -c 2", stdin=script)
    wait_until(lambda: len(lines(cluster)) == 2, "the node to be full")
    high = cluster.submit("-q high -c 2 --wrap 'echo high >> starts'")
    assert reasons(cluster, high) == ["Resources"]
    cluster.write("go1", "")
    wait_until(lambda: len(lines(cluster)) == 4, "two more starts")
    assert lines(cluster)[2:] == ["high", "3"]


def test_a_high_job_passes_short_tasks_that_the_node_holds_already(cluster):
    """Once the gate is shut, the tasks that start hang, and the node has more of them waiting."""
    script = "echo x >> /here/starts; [ -e /here/shut ] || exit 0\n"
    script += "i=$DSEC_ARRAY_TASK_ID; echo $i >> /here/hung\n"
    script += "until [ -e /here/go$i ]; do sleep 0.02; done"
    cluster.submit(f"{SWEEP} -c 2", stdin=script)
    wait_until(lambda: len(lines(cluster)) > 100, "the sweep to be in full flow")
    cluster.write("shut", "")
    wait_until(lambda: len(lines(cluster, "hung")) == 2, "the node to be full")
    cluster.submit("-q high -c 2 --wrap 'echo high >> hung'")
    cluster.output("dq")
    cluster.write(f"go{lines(cluster, 'hung')[0]}", "")
    wait_until(lambda: len(lines(cluster, "hung")) > 2, "the next start")
    assert lines(cluster, "hung")[2] == "high"


def test_a_preempted_task_cleans_up_and_runs_again_through_a_kill(new_cluster):
    cluster = new_cluster(cpus=1, config="[controller]\nmax_requeues = 0\n[qos.low]\ngrace_s = 600")
    script = """#!/bin/sh
        clean_up() { echo term >> starts; until [ -e go ]; do sleep 0.02; done; exit 3; }
        trap clean_up TERM
        echo low$DSEC_ATTEMPT >> starts
        until [ $DSEC_ATTEMPT = 2 ]; do sleep 0.02; done"""
    low = cluster.submit("-q low", stdin=script)
    wait_until(lambda: lines(cluster))
    cluster.submit("-q high --wrap 'echo high >> starts'")
    wait_until(lambda: "term" in lines(cluster))
    restart_controller(cluster)
    cluster.write("go", "")
    [task] = cluster.wait(low)
    assert (task["state"], task["attempts"]) == ("COMPLETED", 2)
    assert lines(cluster) == ["low1", "term", "high", "low2"]


def test_a_task_that_outstays_its_grace_is_killed_and_not_blamed(new_cluster):
    cluster = new_cluster(cpus=1, config="[qos.low]\ngrace_s = 0.2")
    script = "trap '' TERM; echo low >> starts; sleep 600"
    low = cluster.submit("-q low --no-requeue", stdin=script)
    wait_until(lambda: lines(cluster))
    assert cluster.finish("-q high --wrap true")["state"] == "COMPLETED"
    assert cluster.states(low) == ["PREEMPTED"]


@pytest.mark.slow
def test_a_preempted_sandbox_wakes_with_its_processes_after_both_daemons_are_killed(new_cluster):
    cluster = new_cluster(cpus=1, mem="1G", config="[node]\nmemory_overcommit = 1")
    with DSecClient(cluster.url) as client:
        low = client.run_container(DSecContainerRunArgs(qos="low"))
        pid = low.run_shell("sleep 600 >/dev/null 2>&1 & echo $!").stdout.strip()
        high = client.run_container(DSecContainerRunArgs(qos="high"))
        assert (low.state(), reasons(cluster, low.id)) == (State.PAUSED, ["Preempted"])
        cluster.kill("node1")
        restart_controller(cluster)
        cluster.wait_for_state(low.id, "PAUSED")
        assert "it is preempted" in cluster.refused(f"dctl resume {low.id}")
        high.stop()
        cluster.wait_for_state(low.id, "RUNNING")
        assert low.run_shell(f"kill -0 {pid}").exit_code == 0


@pytest.mark.slow
def test_dependencies_updates_and_pauses_outlast_a_kill(new_cluster):
    cluster = new_cluster(cpus=1)
    failed = cluster.finish("--wrap false")["job_id"]
    first = cluster.submit("--wrap 'echo first >> starts; until [ -e go ]; do sleep 0.02; done'")
    wait_until(lambda: lines(cluster))
    never = cluster.submit(f"-d afterok:{failed} --wrap 'echo never >> starts'")
    late = cluster.submit("-b now+1hour --wrap 'echo late >> starts'")
    after = f"-d afterok:{first},afternotok:{failed} --wrap 'echo $DSEC_JOB_QOS >> starts'"
    older, newer = cluster.submit(after), cluster.submit(after)
    cluster.output(f"dctl update {newer} --qos high")
    cluster.wait_for_state(first, "RUNNING")
    cluster.output(f"dctl pause {first}")
    restart_controller(cluster)
    cluster.wait_for_state(first, "PAUSED")
    found = [reasons(cluster, job)[0] for job in (first, never, late, older)]
    assert found == ["PausedByUser", "DependencyNeverSatisfied", "BeginTime", "Dependency"]
    cluster.write("go", "")
    cluster.output(f"dctl resume {first}")
    cluster.wait(older)
    assert lines(cluster) == ["first", "high", "normal"]


def test_only_a_task_that_ends_in_time_passes_a_job_that_waits_for_the_whole_node(new_cluster):
    cluster = new_cluster(cpus=2)
    first = cluster.submit("-t 30 --wrap 'until [ -e go ]; do sleep 0.02; done'")
    cluster.wait_for_state(first, "RUNNING")
    cluster.submit("-c 2 --wrap 'echo whole >> starts'")
    long = cluster.submit("-t 60 --wrap 'echo long >> starts'")
    cluster.finish("-t 10 --wrap 'echo short >> starts'")
    assert reasons(cluster, long) == ["Priority"]
    cluster.write("go", "")
    cluster.wait(long)
    assert lines(cluster) == ["short", "whole", "long"]


def test_the_project_that_has_used_less_goes_first_though_it_came_later(new_cluster):
    cluster = new_cluster(cpus=1)
    for project in ("greedy", "modest"):
        cluster.output(f"dproject create {project}")
    first = cluster.submit("-A greedy --wrap 'until [ -e go ]; do sleep 0.02; done'")
    cluster.wait_for_state(first, "RUNNING")
    older = cluster.submit("-A greedy --wrap 'echo greedy >> starts'")
    cluster.submit("-A modest --wrap 'echo modest >> starts'")
    cluster.write("go", "")
    cluster.wait(older)
    assert lines(cluster) == ["modest", "greedy"]
