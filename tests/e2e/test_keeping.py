"""A cluster moves to PostgreSQL, is backed up, and is brought back."""

import pytest

from tests.support.databases import shared_server
from tests.support.waiting import wait_until

SQLITE = "# Mine.\n[database]\n"
UNTIL_GO = "echo 1 >> starts; until [ -e go ]; do sleep 0.02; done; echo 7 >$DSEC_RESULT"
LARGE_OUTPUT = "".join(f"{n}\n" for n in range(1, 20_001))


def flags_for_new_database():
    server = shared_server()
    return f"{server.url(server.new_database())} --password-file {server.password_file}"


def test_a_cluster_moves_to_postgresql_while_its_task_runs(new_cluster):
    cluster, server = new_cluster(config=SQLITE), shared_server()
    ended = cluster.finish("-J 'naïve \\u0000' --wrap 'echo 3 > $DSEC_RESULT; seq 20000'")
    running = cluster.submit(f"--wrap '{UNTIL_GO}'")
    cluster.wait_for_state(running, "RUNNING")
    (before,), pid = cluster.tasks(1), cluster.pid("dsecctld")

    server.sql(used := server.new_database(), "CREATE TABLE grades (id int)")
    cluster.run(f'cp {server.password_file} "$DSEC_HOME/db-password"')
    move = 'dsec move-database --password-file "$DSEC_HOME/db-password"'
    assert "has tables, such as grades" in cluster.refused(f"{move} {server.url(used)}")
    assert '"nowhere" does not exist' in cluster.refused(f"{move} {server.url('nowhere')}")
    assert (cluster.pid("dsecctld"), cluster.home.config.read_text()) == (pid, SQLITE)

    cluster.run(f"{move} {server.url(name := server.new_database())}")
    cluster.write("go", "")
    assert cluster.wait(running)[0]["result"] == 7
    assert (cluster.folder / "starts").read_text() == "1\n"
    assert (cluster.tasks(1), cluster.log(ended)) == ([before], LARGE_OUTPUT)
    assert server.sql(name, "SELECT count(*) FROM tasks WHERE state = 'COMPLETED'") == [(2,)]
    assert cluster.home.config.read_text().startswith(SQLITE)
    assert 'password_file = "db-password"' in cluster.home.config.read_text()
    assert not cluster.home.database.exists()


@pytest.mark.slow
@pytest.mark.parametrize("start", ["sqlite", "postgresql"])
@pytest.mark.parametrize("end", ["sqlite", "postgresql"])
def test_a_backup_of_a_running_cluster_brings_it_back(new_cluster, start, end):
    server = shared_server()
    old = new_cluster(config=SQLITE if start == "sqlite" else server.config(server.new_database()))
    old.write("kit/opt/greeting", "hello\n")
    old.run("dimage pack kit kit --at /")
    ended = old.finish("--image host --wrap 'seq 20000'")
    held = old.submit("--hold --toolkit kit --wrap 'cat /opt/greeting'")
    old.run("dsec backup saved")
    assert "not empty" in old.refused("dsec backup saved")
    forgotten = old.submit("--hold --wrap true")
    assert "not empty" in old.refused("dsec restore saved")
    old.down()

    new, saved = new_cluster(start=False), old.folder / "saved"
    new.run('rm -rf "$DSEC_HOME"')
    if start == "postgresql":
        assert "name an empty database" in new.refused(f"dsec restore {saved}")
    new.run(
        f"dsec restore {saved} --database {end if end == 'sqlite' else flags_for_new_database()}"
    )
    new.up()
    assert new.log(ended) == LARGE_OUTPUT
    new.run(f"dctl release {held}")
    assert new.log(new.wait(held)[0]) == "hello\n"
    assert new.home.token.read_text() == old.home.token.read_text()
    assert new.submit("--hold --wrap true") > forgotten + 10**5
    assert saved.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_node_that_has_seen_later_epochs_obeys_a_restored_controller(new_cluster):
    cluster = new_cluster(config=SQLITE)
    cluster.run("dsec backup saved")
    for _ in range(2):
        cluster.kill("dsecctld")
        cluster.up()
    cluster.down()
    cluster.run('mv "$DSEC_HOME" lost; dsec restore saved; mv lost/nodes/node1 "$DSEC_HOME/nodes"')
    cluster.up()
    assert cluster.finish("--wrap true")["state"] == "COMPLETED"


@pytest.mark.slow
def test_a_standby_starts_and_stops_beside_a_busy_primary_and_takes_over(new_cluster, tmp_path):
    server = shared_server()
    config = server.config(server.new_database())
    primary = new_cluster(config=f'{config}[store]\nlocation = "{tmp_path}"\n')
    standby = new_cluster(start=False)
    primary.run(f"rm -rf {standby.home.path}; dsec standby {standby.home.path}")
    job = primary.submit("--hold --wrap true")
    assert "stands by" in standby.output("dsec up")
    standby.down()
    standby.up()
    assert primary.states(job) == ["PENDING"]
    primary.down()
    wait_until(lambda: "serves" in (standby.home.logs / "dsecctld.log").read_text())
    assert standby.states(job) == ["PENDING"]
