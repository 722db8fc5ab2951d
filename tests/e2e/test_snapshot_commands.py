"""`dsnap`, `--snapshot`, `pack_diff` and `fork`, as their callers see them."""

import pytest

from libdsec import DSecContainerRunArgs, InvalidRequest, SandboxEnded, sync
from tests.support.waiting import wait_until


def running(cluster, flags, script):
    """The id of a task that has run `script`, and waits."""
    job = cluster.submit(f"{flags} --wrap '{script}; echo ready; sleep 600'")
    wait_until(lambda: "ready" in cluster.output(f"dlog {job}"))
    return job


def test_a_running_task_is_packed_and_what_was_dropped_is_said(cluster, name):
    cluster.write("repo/old", "")
    cluster.write("repo/edited", "")
    script = "rm old; echo 1 >edited; echo kept >new; touch x.pyc /root/.bash_history"
    job = running(cluster, "--workspace repo", script)
    said = cluster.output(f"dsnap pack {job} {name} --exclude '*.pyc'")
    assert "/root/.bash_history (" in said
    assert "/workspace/x.pyc (" in said
    assert cluster.states(job) == ["RUNNING"]
    assert cluster.output(f"drun --image {name} sh -c 'ls; cat new'") == "edited\nnew\nkept\n"

    changes = set(cluster.output(f"dsnap diff {name}").splitlines())
    assert {"D /workspace/old", "C /workspace/edited", "A /workspace/new"} <= changes
    assert {"change": "deleted", "path": "/workspace/old"} in cluster.json(
        f"dsnap diff {name} --json"
    )
    assert cluster.output(f"dsnap diff {name} {name}") == ""
    shown = cluster.json(f"dsnap show {name} --json")
    assert (shown["task"], "/workspace/x.pyc" in shown["dropped"]["paths"]) == (str(job), True)
    assert name in cluster.output("dsnap list")
    assert "host" in cluster.refused(f"dsnap export {name} image.tar")
    assert not (cluster.folder / "image.tar").exists()
    cluster.run(f"dsnap rm {name}")
    assert name not in cluster.output("dsnap list --json")


def test_a_toolkit_snapshot_is_the_changes_alone(cluster, name):
    cluster.write("first/first", "")
    cluster.write("second/second", "")
    job = running(cluster, "--workspace first", "touch /opt/tool")
    assert cluster.json(f"dsnap pack {job} {name} --as toolkit --json")["kind"] == "toolkit"
    listed = cluster.output(f"drun --workspace second --toolkit {name} sh -c 'ls; ls /opt/tool'")
    assert listed == "second\n/opt/tool\n"


def test_what_cannot_be_packed_is_refused_with_the_way_on(cluster, name):
    assert "--image" in cluster.refused(f"dsnap pack {running(cluster, '', ':')} {name}")
    array = cluster.submit("--image host --hold --array 0-1 --wrap true")
    assert f"as in {array}_3" in cluster.refused(f"dsnap pack {array} {name}")
    assert f"{array}_1" in cluster.refused(f"dsnap pack {array}_1 {name}")


def test_each_row_that_completes_leaves_its_snapshot(cluster, name):
    cluster.write("rows.jsonl", '{"id": "a", "code": 0}\n{"id": "b", "code": 1}\n')
    flags = f"--manifest rows.jsonl --snapshot '{name}:{{id}}' --input code:/code"
    cluster.wait(cluster.submit(f"{flags} --wrap 'exit $(cat /code)'"))
    names = [each["name"] for each in cluster.json("dsnap list --json")]
    assert [each for each in names if each.startswith(name)] == [f"{name}:a"]


async def test_pack_diff_gives_an_image_and_says_what_it_dropped(client, sandbox, name):
    await sandbox.run_shell("echo kept >/kept; touch /a.log /root/.netrc")
    snapshot = await sandbox.pack_diff(name, exclude="*.log")
    await sandbox.run_shell("echo later >/kept")
    assert {"/a.log", "/root/.netrc"} <= snapshot.dropped.keys()
    assert snapshot.dropped_count >= 2
    restored = await client.run_container(DSecContainerRunArgs(container_image=snapshot.name))
    assert (await restored.run_shell("cat /kept /a.log /root/.netrc")).stdout == "kept\n"
    with pytest.raises(InvalidRequest, match="kind must be"):
        await sandbox.pack_diff(name, kind="layer")
    await sandbox.stop()
    with pytest.raises(SandboxEnded):
        await sandbox.pack_diff(name)


def test_forks_have_every_file_and_the_settings_and_go_their_own_ways(cluster):
    args = DSecContainerRunArgs(env={"WHO": "parent"}, workdir="/w", labels={"run": "1"})
    with sync.DSecClient(cluster.url) as client, client.run_container(args) as parent:
        parent.run_shell("echo $WHO | tee file /tmp/file /root/.bash_history")
        assert parent.fork(0) == []
        forks = parent.fork(4)
        assert [(fork.index, fork.labels) for fork in forks] == [(n, args.labels) for n in range(4)]
        for fork in forks:
            fork.run_shell(f"echo {fork.index} >>file")
        for fork in forks:
            result = fork.run_shell("echo $WHO; cat /tmp/file /root/.bash_history file")
            assert result.stdout == "parent\n" * 4 + f"{fork.index}\n"
        assert parent.read_file("file") == b"parent\n"
        assert forks[3].fork(1)[0].read_file("file") == b"parent\n3\n"


@pytest.mark.timeout(600)
@pytest.mark.slow
async def test_a_chain_of_600_snapshots_starts_with_every_step_and_deletion(client, name):
    image = "host"
    for step in range(600):
        async with await client.run_container(DSecContainerRunArgs(container_image=image)) as box:
            deletion = f"rm /steps/{step - 50}" if step >= 50 and step % 2 else ":"
            script = f"mkdir -p /steps; echo {step} | tee /last >/steps/{step}; {deletion}"
            assert (await box.run_shell(script)).exit_code == 0
            image = (await box.pack_diff(f"{name}:{step}")).name
    last = await client.run_container(DSecContainerRunArgs(container_image=image))
    found = (await last.run_shell("cat /steps/*")).stdout.split()
    assert sorted(map(int, found)) == [n for n in range(600) if n % 2 == 0 or n >= 550]
    assert await last.read_file("/last") == b"599\n"
    middle = await client.run_container(DSecContainerRunArgs(container_image=f"{name}:299"))
    assert await middle.read_file("/last") == b"299\n"
