"""dproject from a terminal, and a builder and a solver kept apart on a real cluster."""

import pytest

from dsec.errors import Unauthenticated
from libdsec import DSecClient, DSecContainerRunArgs


def token_for(cluster, project, flags=""):
    return cluster.output(f"dproject token create ada -A {project} {flags}").strip()


def test_a_manager_divides_a_project_and_its_quota_holds_tasks_back(cluster):
    cluster.run("dproject create uni --shares 3 --cpus 1.5 --mem 2G --qos normal,low")
    cluster.run("dproject add uni ada --manager")
    ada = f"DSEC_TOKEN={token_for(cluster, 'uni')}"
    assert "can't have 2 CPUs" in cluster.refused(f"{ada} dproject create uni/evals --cpus 2")
    assert "--mem: 'lots' is not" in cluster.refused(f"{ada} dproject create uni/evals --mem lots")
    cluster.run(f"{ada} dproject create uni/evals --sandboxes 0 --description 'Nightly runs'")
    notes = cluster.run(f"{ada} dproject add uni/evals bob grace root no-such-user").stderr
    assert "'no-such-user', who has no Unix account" in notes
    assert "root" not in notes
    cluster.run(f"{ada} dproject remove uni/evals grace root no-such-user")
    assert cluster.json("dproject members uni/evals --json") == [{"user": "bob", "role": "member"}]

    submit = f"{ada} dsub --parsable -A uni/evals --image host -c 0.1 --mem 64M --wrap 'sleep 600'"
    assert "project 'uni/evals' is 0 sandboxes; choose another" in cluster.refused(submit)
    cluster.run(f"{ada} dproject set uni/evals --sandboxes 1")
    assert "dimage list -A uni/evals" in cluster.refused(f"{submit} --toolkit unknown:1")
    assert "dsnap list -A uni/evals" in cluster.refused("dimage show -A uni/evals unknown")
    assert "may not use the QoS 'high'" in cluster.refused(f"{submit} -q high")
    job = cluster.output(f"{submit} --array 0-1").strip()
    cluster.wait_for_state(f"{job}_0", "RUNNING")
    assert "AssocGrp" in cluster.output(f"dq -j {job}_1")
    for shown in (job, f"{job}_1"):
        assert "1 sandbox, of the project 'uni/evals'" in cluster.output(f"dctl show {shown}")
    assert "Full quota" not in cluster.output(f"dctl show {job}_0")
    rows = [line.split() for line in cluster.output(f"{ada} dproject list -h").splitlines()]
    assert [(row[0], *row[4:]) for row in rows] == [
        ("uni*", "1", "0.1/1.5", "64M/2G", "0B", "normal,low"),
        ("uni/evals", "1/1", "0.1/1.5^", "64M/2G^", "0B", "normal,low"),
    ]
    assert "64M of 2G (the quota of a project above)" in cluster.output("dproject show uni/evals")
    cluster.run(f"{ada} dproject set uni/evals --sandboxes none")
    cluster.wait_for_state(f"{job}_1", "RUNNING")

    assert "--force" in cluster.refused(f"{ada} dproject rm uni/evals")
    cluster.run(f"{ada} dproject rm uni/evals --force")
    assert {task["state"] for task in cluster.json(f"dacct -j {job} --json")} == {"CANCELLED"}
    assert [each["name"] for each in cluster.json("dproject list uni --json")] == ["uni"]


def test_a_token_is_revoked_by_its_value(cluster):
    token = cluster.output("dproject token create ada").strip()
    cluster.run(f"DSEC_TOKEN={token} dq; dproject token revoke {token}")
    assert "token" in cluster.refused(f"DSEC_TOKEN={token} dq")


def test_a_default_that_a_token_cannot_use_is_an_error_and_no_traceback(cluster):
    token = cluster.output("dproject token create").strip()
    cluster.run("dproject create aside && dproject default aside")
    try:
        assert "can't use your default" in cluster.refused(f"DSEC_TOKEN={token} dproject show")
    finally:
        cluster.run("dproject rm aside")


def test_a_solver_gets_what_is_shared_and_nothing_else_of_the_builders(cluster, tmp_path):
    for project in ("lab", "lab/build", "lab/solve --storage 10M"):
        cluster.run(f"dproject create {project}")
    cluster.run("dproject add lab ada --manager")
    builder, solver = (
        f"DSEC_TOKEN={token_for(cluster, project, '--role member --expires 1h')}"
        for project in ("lab/build", "lab/solve")
    )
    for name, size_bytes in (("task", 1), ("tests", 1), ("large", 11 << 20)):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.txt").write_bytes(b"x" * size_bytes)
    cluster.run(f"dimage pack -A lab/build {tmp_path}/tests hidden")
    cluster.run(
        f"{builder} dsub --wait --workspace {tmp_path}/task --snapshot env --wrap 'echo 1 > built'"
    )
    assert "reaches only" in cluster.refused(f"{builder} dimage share env lab/solve")
    cluster.run("dimage share -A lab/build env lab/solve --as env:v1")

    assert cluster.output(f"{solver} drun --image env:v1 ls").split() == ["built", "task.txt"]
    assert cluster.output("dsnap diff -A lab/solve env:v1").endswith("A /workspace/built\n")
    assert [each["name"] for each in cluster.json(f"{solver} dsnap list --json")] == ["env:v1"]
    assert "no toolkit 'hidden'" in cluster.refused(f"{solver} drun --toolkit hidden true")
    assert "reaches only" in cluster.refused(f"{solver} dimage list -A lab/build")
    for command in (f"dimage pack {tmp_path}/large big", f"drun --toolkit {tmp_path}/large true"):
        assert "storage quota is 10M" in cluster.refused(f"{solver} {command}")


async def test_a_sandbox_forks_in_its_project_and_closes_to_a_revoked_token(cluster, tmp_path):
    cluster.run("dproject create rl && dproject create rl/train && dproject add rl ada --manager")
    (tmp_path / "answer").write_text("42")
    args = DSecContainerRunArgs(project="rl/train", workspace=tmp_path)
    async with DSecClient(cluster.url, token_for(cluster, "rl")) as client:
        sandbox = await client.run_container(args)
        (fork,) = await sandbox.fork(1)
        assert await fork.read_file("answer") == b"42"
        assert cluster.json("dproject show rl/train --json")["used"]["sandboxes"] == 2

        cluster.run("dproject token revoke -A rl")
        # The node hears of it before any later order.
        cluster.run("dsub --wait --wrap true")
        with pytest.raises(Unauthenticated, match="revoked"):
            await fork.read_file("answer")
    assert cluster.output(f"dexec {fork.id} -- cat answer") == "42"
    cluster.run("dproject rm rl/train --force")
