"""dcancel and dctl's verbs, as a user types them."""

import pytest

from tests.support.waiting import wait_until


def test_dcancel_takes_tasks_ranges_and_jobs(cluster):
    job = cluster.submit("-H -a 0-4 --wrap true")
    cluster.run(f"dcancel {job}_0 '{job}_[2-3]'")
    assert cluster.states(job) == ["CANCELLED", "PENDING", "CANCELLED", "CANCELLED", "PENDING"]
    said = f"{cluster.account.name} asked to cancel 3 tasks of job {job}"
    assert said in (cluster.home.logs / "dsecctld.log").read_text()
    assert cluster.run(f"dcancel {job}").stderr == ""
    assert "no unfinished task" in cluster.run(f"dcancel {job}").stderr


def test_dcancel_takes_only_what_matches_every_filter(cluster):
    running = cluster.submit("-J a,b --wrap 'sleep 600'")
    held, other = (cluster.submit(f"-H -J {name} --wrap true") for name in ("a,b", "a"))
    cluster.wait_for_state(running, "RUNNING")
    cluster.run(f"dcancel -n a,b -t pending -u {cluster.account.name}")
    states = [cluster.states(job) for job in (running, held, other)]
    assert states == [["RUNNING"], ["CANCELLED"], ["PENDING"]]


@pytest.mark.parametrize("arguments", ["", "''", "-n '' -t PD", "-u , -t PD", "-s NOPE -t PD"])
def test_an_empty_or_bad_argument_cancels_nothing(cluster, arguments):
    job = cluster.submit("-H --wrap true")
    cluster.refused(f"dcancel {arguments}")
    assert cluster.states(job) == ["PENDING"]


def test_a_signal_reaches_the_script_and_cancels_nothing(cluster):
    script = "trap 'exit 0' USR1; touch ready; while :; do sleep 0.02; done"
    job = cluster.submit("", stdin=script)
    wait_until((cluster.folder / "ready").exists)
    cluster.run(f"dcancel -s sigusr1 {job}")
    assert cluster.wait(job)[0]["state"] == "COMPLETED"


def test_a_task_ended_with_kill_is_cancelled_and_has_not_failed(cluster):
    job = cluster.submit("--wrap 'sleep 600'")
    cluster.wait_for_state(job, "RUNNING")
    cluster.run(f"dcancel -s 9 {job}")
    assert cluster.wait(job)[0]["state"] == "CANCELLED"


def test_held_tasks_are_passed_over_until_released(cluster):
    job = cluster.submit("-H -a 0-2 --wrap true")
    blocker = cluster.submit("-c 4 --wrap 'sleep 600'")
    cluster.wait_for_state(blocker, "RUNNING")
    assert cluster.output(f"dctl release {job}") == "3 tasks released\n"
    assert cluster.output(f"dctl hold {job}_0") == "1 task held\n"
    cluster.run(f"dcancel {blocker}")
    cluster.wait_for_state(f"{job}_[1-2]", "COMPLETED")
    assert cluster.output("dq -h -o '%i %r'") == f"{job}_0 JobHeldUser\n"
    cluster.run(f"dctl release {job}")
    assert {task["state"] for task in cluster.wait(job)} == {"COMPLETED"}


def test_requeue_starts_a_running_task_again(cluster):
    job = cluster.submit("--wrap '[ $DSEC_ATTEMPT = 2 ] || sleep 600'")
    cluster.wait_for_state(job, "RUNNING")
    cluster.run(f"dctl requeue {job}")
    (task,) = cluster.wait(job)
    assert (task["state"], task["attempts"]) == ("COMPLETED", 2)


def test_retry_runs_again_what_did_not_complete_or_just_one_state(cluster):
    job = cluster.submit("-H -a 0-2 --wrap '[ $DSEC_ARRAY_TASK_ID$DSEC_ATTEMPT != 11 ]'")
    cluster.run(f"dcancel {job}_2; dctl release {job}")
    assert [task["state"] for task in cluster.wait(job)] == ["COMPLETED", "FAILED", "CANCELLED"]
    assert cluster.output(f"dctl retry {job} --state failed") == "1 task queued again\n"
    assert [task["attempts"] for task in cluster.wait(job)] == [1, 2, 0]
    cluster.run(f"dctl retry {job}; dctl release {job}")
    assert [task["attempts"] for task in cluster.wait(job)] == [1, 2, 1]
    assert "nothing to retry" in cluster.run(f"dctl retry {job}").stderr


def test_drained_nodes_take_no_task_until_undrained(new_cluster):
    cluster = new_cluster(nodes=2)
    cluster.run("dctl drain 'node[1-2]' --reason 'new disk'")
    nodes = cluster.json("dinfo --json")
    assert [(node["state"], node["reason"]) for node in nodes] == [("drained", "new disk")] * 2
    job = cluster.submit("-a 0-7 --wrap true")
    cluster.run("dctl undrain node2")
    assert {task["node"] for task in cluster.wait(job)} == {"node2"}
    assert "node9" in cluster.refused("dctl drain node9")
