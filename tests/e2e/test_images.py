"""Images, workspaces and toolkits, from the commands and from Python."""

import asyncio
import base64
import gzip
import json
import os
import re
import subprocess
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from libdsec import DSecContainerRunArgs, DSecError
from tests.support.oci import Blobs, member, mock_registry, tar


@pytest.fixture
def registry():
    with mock_registry() as server:
        yield server


def layer(text):
    return tar(member("version", text.encode()), member("unique", uuid.uuid4().bytes))


def with_shell(text):
    """An image that runs scripts: the host's sh, with its libraries."""
    listed = subprocess.check_output(["ldd", "/bin/sh"], text=True).split()
    files = ["/bin/sh", *(word for word in listed if word.startswith("/"))]
    members = [member(path[1:], Path(path).read_bytes(), mode=0o755) for path in files]
    return tar(*members), layer(text)


PRINT_VERSION = "--wrap 'read v </version; echo $v'"


def blob_requests(registry, image):
    wanted = registry.blobs.layers_of(image)[-1]
    return [each for each in registry.requests if each.path.endswith(wanted)]


@pytest.mark.parametrize("form", ["layout", "archive", "rootfs", "piped"])
def test_each_kind_of_source_imports_and_runs(cluster, name, form):
    blobs = Blobs()
    blobs.image(*with_shell(form))
    source = "source"
    if form == "layout":
        blobs.layout(cluster.folder / source)
    elif form == "rootfs":
        cluster.write("base.tar", with_shell(form)[0])
        cluster.run("echo rootfs >version; tar rf base.tar version; gzip <base.tar >source")
    else:
        cluster.write(source, gzip.compress(blobs.archive(), 1))
    line = f"cat source | dimage import - {name}" if form == "piped" else None
    assert cluster.output(line or f"dimage import source {name}").startswith(f"Imported {name}: ")
    assert cluster.finish(f"--image {name} {PRINT_VERSION}")["stdout"] == f"{form}\n"


def test_a_terminal_shows_an_imports_progress(cluster, registry, name):
    image, may_go_on = registry.blobs.image(*with_shell("shown")), threading.Event()
    held = registry.blobs.layers_of(image)[-1]
    registry.intercept = lambda request: request.path.endswith(held) and not may_go_on.wait(60)
    screen, terminal = os.openpty()
    command = cluster.start(f"dimage import docker://{registry.address}/x {name}", stderr=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", 0) as drawn, suppress(OSError):
        while not re.search(rb"Importing: +\d+%", shown):
            shown += drawn.read(4096)
        may_go_on.set()
        drawn.read()
    assert may_go_on.is_set(), shown
    assert command.wait() == 0


def test_a_name_is_listed_shown_and_removed(cluster, name):
    cluster.write("tools/opt/tool", "1")
    packed = cluster.json(f"dimage pack tools {name}:v1 --json")
    assert (packed["kind"], packed["layer_count"]) == ("toolkit", 1)
    assert f"{name}:v1" in [each["name"] for each in cluster.json("dimage list --json")]
    assert f"{name}:v1" in cluster.output("dimage list")
    assert packed["layers"][0]["digest"] in cluster.output(f"dimage show {name}:v1")
    assert name not in cluster.output("dsnap list")
    assert name in cluster.refused(f"dsnap rm {name}:v1")
    cluster.run(f"dimage rm {name}:v1")
    assert name in cluster.refused(f"dimage show {name}:v1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dimage import gone.tar x", "there is no file gone.tar"),
        ("dimage import oci:layout x", "leave out oci:"),
        ("dimage import . x", "not an OCI layout; `dimage pack`"),
        ("echo words >text; dimage import text x", "tar"),
        ("dimage import 'docker://' x", "is not an image reference"),
        ("dimage pack gone x", "gone: No such file"),
        ("dimage pack . x --at workspace", "must start with /"),
        ("dimage pack . 'a b'", "'a b'"),
        ("dsub --workspace no-such-name --wrap true", "no-such-name"),
        ("dsnap pack self x", "--allow-snapshot"),
        ("dsnap export no-such-name out.tar; s=$?; ls -A | grep . || exit $s", "no-such-name"),
    ],
)
def test_bad_input_gets_an_error_that_names_it(cluster, line, message):
    assert message in cluster.refused(line)


def test_folders_are_laid_over_the_image_in_order(cluster):
    cluster.write("repo/main.txt", "repository\n")
    cluster.write("old/usr/local/bin/tool", "#!/bin/sh\necho old", 0o755)
    cluster.write("old/opt/kept", "kept\n")
    cluster.write("new/usr/local/bin/tool", "#!/bin/sh\necho new", 0o755)
    cluster.run("touch -d @1500000000.25 repo/main.txt; ln -s main.txt repo/link")
    script = "pwd; tool; cat link /opt/kept; stat -c %.2Y,%u main.txt; echo changed >main.txt"
    output = cluster.output(f"drun --workspace repo --toolkit old --toolkit new sh -ec '{script}'")
    assert output == "/workspace\nnew\nrepository\nkept\n1500000000.25,0\n"
    assert (cluster.folder / "repo/main.txt").read_text() == "repository\n"


def test_a_new_toolkit_version_builds_one_layer(new_cluster):
    cluster = new_cluster()

    def layers_after_a_run():
        output = cluster.output("drun --workspace repo --toolkit tools cat /opt/version")
        return output, len(list(cluster.home.store.glob("layers/*/*")))

    cluster.write("repo/main.py", "")
    cluster.write("tools/opt/version", "1")
    _, count = layers_after_a_run()
    assert layers_after_a_run() == ("1", count)
    cluster.write("tools/opt/version", "2")
    assert layers_after_a_run() == ("2", count + 1)


def test_each_row_has_its_own_workspace(cluster):
    for number in range(5):
        cluster.write(f"set/repos/{number}/number", str(number))
    cluster.write(
        "set/rows.csv", "id,repo\r\n" + "".join(f"r{n},repos/{n % 5}\r\n" for n in range(10))
    )
    job = cluster.submit(
        "--manifest set/rows.csv --workspace '{repo}' --wrap 'cat number >$DSEC_RESULT'"
    )
    assert [task["result"] for task in cluster.wait(job)] == [0, 1, 2, 3, 4] * 2


async def test_many_first_uses_at_once_import_once(cluster, client, registry):
    image = registry.blobs.image(*with_shell("shared"))
    reference = f"{registry.address}/crowd"
    jobs = [cluster.start(f"dsub --parsable --image {reference} {PRINT_VERSION}") for _ in range(3)]
    args = DSecContainerRunArgs(container_image=reference, memory_limit_mb=64)
    sandboxes = await asyncio.gather(*(client.run_container(args) for _ in range(30)))
    assert {await each.read_file("/version") for each in sandboxes} == {b"shared"}
    for job in jobs:
        (task,) = cluster.wait(int(job.communicate()[0]))
        assert cluster.log(task) == "shared\n"
    assert len(blob_requests(registry, image)) == 1


def test_tasks_wait_as_importing_and_hold_up_no_other(cluster, registry):
    image, may_go_on = registry.blobs.image(*with_shell("slow")), threading.Event()
    held = registry.blobs.layers_of(image)[-1]
    registry.intercept = lambda request: request.path.endswith(held) and not may_go_on.wait(60)
    try:
        job = cluster.submit(f"--image {registry.address}/slow {PRINT_VERSION}")
        assert "(Importing)" in cluster.output(f"dq -j {job}")
        assert cluster.finish("--image host --wrap true")["state"] == "COMPLETED"
        assert cluster.states(job) == ["PENDING"]
    finally:
        may_go_on.set()
    assert cluster.log(cluster.wait(job)[0]) == "slow\n"


def test_a_bad_image_ends_only_its_own_tasks(cluster, registry):
    registry.blobs.image(*with_shell("good"), tag="good")
    registry.blobs.image(tar(member("../outside", b"x")), tag="escapes")
    damaged = registry.blobs.image(layer("damaged"), tag="damaged")
    blob = registry.blobs.layers_of(damaged)[0]
    registry.blobs[blob] = registry.blobs[blob][:4] + b"\x01" + registry.blobs[blob][5:]
    tags = ["good", "missing", "escapes", "damaged", "good"]
    cluster.write("rows.jsonl", "".join(json.dumps({"tag": tag}) + "\n" for tag in tags))
    flags = f"--manifest rows.jsonl --image '{registry.address}/mixed:{{tag}}'"
    tasks = cluster.wait(cluster.submit(f"{flags} {PRINT_VERSION}"))
    assert [task["state"] for task in tasks] == ["COMPLETED", *["BOOT_FAIL"] * 3, "COMPLETED"]
    for task, cause in zip(tasks[1:4], ["missing", "../outside", "digest"], strict=True):
        assert cause in task["reason"]
    assert "missing" in cluster.refused(f"dsub --image {registry.address}/mixed:missing --wrap :")


def test_a_waiting_job_keeps_its_image_when_the_tag_moves_or_goes(cluster, registry, name):
    reference = f"{registry.address}/moving"
    registry.blobs.image(*with_shell("first"))
    cluster.run(f"dimage import docker://{reference} {name}")
    by_name = cluster.submit(f"--hold --image {name} {PRINT_VERSION}")
    registry.blobs.image(*with_shell("second"))
    by_reference = cluster.submit(f"--hold --image {reference} {PRINT_VERSION}")
    registry.blobs.image(*with_shell("third"))
    cluster.run(f"dimage import docker://{reference} {name}")
    assert cluster.finish(f"--image {name} {PRINT_VERSION}")["stdout"] == "third\n"
    cluster.run(f"dimage rm {name}; dimage gc; dctl release {by_name} {by_reference}")
    logs = [cluster.log(cluster.wait(job)[0]) for job in (by_name, by_reference)]
    assert logs == ["first\n", "second\n"]


def test_a_short_name_comes_from_the_mirror(new_cluster, registry):
    registry.blobs.image(*with_shell("mirrored"), tag="3.12")
    config = f'[registry.mirrors]\n"docker.io" = ["http://{registry.address}"]'
    task = new_cluster(config=config).finish(f"--image python:3.12 {PRINT_VERSION}")
    assert task["stdout"] == "mirrored\n"
    assert "/v2/library/python/manifests/3.12" in [r.path.split("?")[0] for r in registry.requests]


def test_a_registry_that_is_not_allowed_is_never_asked(new_cluster, registry):
    cluster = new_cluster(config="[registry]\nallowed = []")
    assert "registry.allowed" in cluster.refused(f"dsub --image {registry.address}/a --wrap true")
    assert not registry.requests


async def test_dockers_login_is_used_and_never_stored(
    cluster,
    client,
    registry,
    monkeypatch,
):
    password = uuid.uuid4().hex
    login = base64.b64encode(f"ada:{password}".encode()).decode()
    challenge = {"WWW-Authenticate": 'Basic realm="tests"'}
    registry.intercept = lambda request: (
        request.headers["Authorization"] != f"Basic {login}" and request.answer(401, b"", challenge)
    )
    for tag in ("dsub", "drun", "dimage", "python"):
        registry.blobs.image(*with_shell(tag), tag=tag)
    private = f"{registry.address}/private"
    cluster.env["DOCKER_CONFIG"] = str(cluster.folder)
    assert private in cluster.refused(f"dsub --image {private}:dsub --wrap true")

    cluster.write("config.json", json.dumps({"auths": {registry.address: {"auth": login}}}))
    assert cluster.finish(f"--image {private}:dsub {PRINT_VERSION}")["stdout"] == "dsub\n"
    cluster.run(f"drun --image {private}:drun sh -c :")
    cluster.run(f"dimage import docker://{private}:dimage private")
    monkeypatch.setenv("DOCKER_CONFIG", str(cluster.folder))
    sandbox = await client.run_container(DSecContainerRunArgs(container_image=f"{private}:python"))
    assert await sandbox.read_file("/version") == b"python"
    kept = [cluster.home.path / "db", cluster.home.path / "logs", cluster.home.store]
    assert (
        cluster.run(["grep", "-rlF", f"-e{password}", f"-e{login}", *kept], check=False).stdout
        == ""
    )


async def test_python_takes_folders_and_sees_each_edit(cluster, client):
    source = cluster.write("repo/file", "one")
    cluster.write("tools/opt/tool", "tool")
    args = DSecContainerRunArgs(workspace=source.parent, toolkits=[cluster.folder / "tools"])
    for text in ("one", "two"):
        source.write_text(text)
        async for sandbox in client.run_containers(args, 2):
            assert (await sandbox.run_shell("cat file /opt/tool")).stdout == f"{text}tool"
    job = await client.submit(wrap="cat file", workspace=source.parent)
    await job.wait()
    assert await job.output() == b"two"


async def test_one_callers_bad_stack_fails_no_other(cluster, client):
    wanted = [{}, {"workspace": "./gone"}, {"workspace": "no-such-name"}, {"toolkits": "tools"}]
    good, *bad = await asyncio.gather(
        *(client.run_container(DSecContainerRunArgs(**each)) for each in wanted),
        return_exceptions=True,
    )
    assert (await good.run_shell("echo fine")).stdout == "fine\n"
    for error, words in zip(bad, ["./gone", "no-such-name", "must be a list"], strict=True):
        assert isinstance(error, DSecError)
        assert words in str(error)


def test_an_imports_warnings_are_shown_each_time(cluster, name):
    cluster.write("root.tar", tar(member(name, uid=10**6)))
    for _ in range(2):
        warned = cluster.run(f"dimage import root.tar {name}").stderr
        assert warned.startswith("dimage: warning: ids above 65535 became 65534")


def test_a_mistyped_name_gets_the_nearest_one(cluster):
    cluster.write("tools/opt/tool", "")
    cluster.run("dimage pack tools _with-pytest")
    for line in ("dsub --wrap : --image", "dsub --wrap : --toolkit", "dsnap show"):
        assert "did you mean '_with-pytest'?" in cluster.refused(f"{line} _with-pytset")
        assert "did you mean" not in cluster.refused(f"{line} _other")
