import sqlite3
from contextlib import closing
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from tests.support.waiting import wait_until


def while_down(cluster, statement):
    """Stands in for the days that would have to pass."""
    cluster.kill("dsecctld")
    with closing(sqlite3.connect(cluster.home.database)) as database, database:
        database.execute(statement)
    cluster.up()


@pytest.mark.slow
def test_a_nightly_sweep_runs_on_the_folder_it_was_given_until_it_is_removed(new_cluster):
    cluster = new_cluster(config='[retention]\noutput_s = "1d"')
    cluster.run("mkdir repo; echo first >repo/data; printf 'n\\n1\\n2\\n' >rows.csv")
    cluster.write("run.sh", "#!/bin/sh\n#DSUB --cron '17 3 29 feb *'\ncat data\n")
    added = cluster.output("TZ=Asia/Tokyo dsub --workspace ./repo --manifest rows.csv run.sh")
    assert added.startswith("Added schedule 1; it first runs at ")
    assert added.endswith("-02-29T03:17:00\n")
    cluster.run("echo second >repo/data")

    for job in (1, 2):
        cluster.run("dimage gc")
        while_down(cluster, "UPDATE schedules SET due_at = 1")
        wait_until(
            lambda job=job: cluster.json("dctl schedule list --json")[0]["last_job_id"] == job
        )
        assert [cluster.log(task) for task in cluster.wait(job)] == ["first\n"] * 2

    (listed,) = cluster.json("dctl schedule list --json")
    next_run = datetime.fromisoformat(listed["next_run_at"]).astimezone(ZoneInfo("Asia/Tokyo"))
    assert f"{next_run:%m-%d %H:%M}" == "02-29 03:17"
    assert "17 3 29 feb *  Asia/Tokyo" in cluster.output("dctl schedule list")
    cluster.run("dctl schedule remove 1")
    assert "you have no schedule 1" in cluster.refused("dctl schedule remove 1")

    while_down(cluster, "UPDATE jobs SET ended_at = 1 WHERE id = 1")
    wait_until(lambda: "have expired" in cluster.output("dlog 1_0 2>&1 || true"))
    assert cluster.output("dlog 2_0") == "first\n"
    assert cluster.states(1) == ["COMPLETED"] * 2
