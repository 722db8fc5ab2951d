"""A cluster whose store is in S3, or in a folder that may be unmounted."""

import json
import os
import shutil
import signal
import subprocess
import sysconfig
import tarfile
import time
from pathlib import Path

import pytest

from benchmarks.harness.ports import free_ports
from dsec import api
from dsec.errors import Unavailable
from dsec.store.credentials import keys_in
from dsec.store.keys import CHUNKS, LAYERS, UPLOADS
from tests.support.oci import Blobs, member, tar
from tests.support.waiting import wait_until


def finding(cluster):
    said = cluster.output("dsec doctor --json", check=False)
    return next(each for each in json.loads(said) if each["topic"] == "store")


def stored_bytes(cluster):
    files = [*cluster.home.store.glob("chunks/*/*"), *cluster.home.store.glob("layers/*/*")]
    return sum(file.stat().st_size for file in files)


def test_everything_works_on_s3_and_its_keys_stay_secret(new_cluster, s3):
    keys = keys_in(s3.server.credentials_file)
    cluster = new_cluster(config=s3.config(credentials_file=""), start=False)
    cluster.write("keys.sh", f"AWS_ACCESS_KEY_ID={keys.key_id} AWS_SECRET_ACCESS_KEY={keys.secret}")
    cluster.run("(set -a; . ./keys.sh; rm keys.sh; dsec up --cpus 2 --mem 4G)")

    (blobs := Blobs()).image(tar(member("opt/a", b"imported\n")), tar(member("opt/b", b"too\n")))
    (cluster.folder / "image.tar").write_bytes(blobs.archive())
    cluster.run("dimage import image.tar image; mkdir work; echo packed >work/c")
    script = "cat /opt/a /opt/b c >all; seq 100000; env; cat /proc/*/environ || true"
    task = cluster.finish(
        f"--toolkit image --workspace ./work --collect all --snapshot done --wrap '{script}'"
    )
    assert task["state"] == "COMPLETED"
    assert task["stdout"].startswith("".join(f"{n}\n" for n in range(1, 100_001)))
    collected = cluster.output(f"dcp {task['id']}: got >/dev/null; find got -name all | xargs cat")
    assert collected.split() == ["imported", "too", "packed"]
    assert "/workspace/all" in cluster.output("dsnap diff done")
    cluster.run("dsnap export image out.tar; dimage import out.tar again")
    assert cluster.json("dimage show image --json")["shared_bytes"] > 0

    store = s3.open()
    cluster.run("dimage rm image again")
    then_ns = store.now_ns()
    wait_until(lambda: store.now_ns() > then_ns)
    assert cluster.json("dimage gc --json")["uploads"]
    assert cluster.output("drun --image done cat /opt/a /workspace/c").split() == [
        "imported",
        "packed",
    ]
    assert list(store.scan(UPLOADS)), "the export is kept for an hour"
    cluster.run("dimage rm done")
    then_ns = store.now_ns()
    wait_until(lambda: store.now_ns() > then_ns)
    assert cluster.json("dimage gc --json")["layers"]
    assert [*store.scan(LAYERS), *store.scan(CHUNKS)] == []

    assert not cluster.home.store.exists()
    seen = task["stdout"] + subprocess.getoutput("ps -eww -o args")
    for path in (*cluster.home.logs.iterdir(), *cluster.home.database.parent.iterdir()):
        seen += path.read_text(errors="replace")
    assert keys.key_id not in seen
    assert keys.secret not in seen


def test_a_store_that_is_unreachable_or_anothers_starts_no_cluster(new_cluster, s3):
    endpoint = f"http://127.0.0.1:{free_ports(1)[0]}"
    cluster = new_cluster(config=s3.config(endpoint=endpoint), start=False)
    assert f"no answer from {endpoint}" in cluster.refused("dsec up")
    assert cluster.pid("dsecctld") is None

    cluster.home.config.write_text(s3.config())
    (store := s3.open()).mark()
    store.publish("owners/another", b"")
    assert "belongs to another cluster" in cluster.refused("dsec up")
    assert finding(cluster)["verdict"] == "invalid"


@pytest.mark.slow
def test_an_unmounted_store_is_away_and_a_finished_task_waits_for_it(new_cluster):
    cluster = new_cluster(config='[store]\nlocation = "../shared"\n')
    store, aside = (cluster.home.path.parent / name for name in ("shared", "aside"))
    cluster.run("mkdir tools; echo hello >tools/a; dimage pack tools tools")
    job = cluster.submit("--wrap 'until [ -e go ]; do sleep 0.02; done; seq 100000; touch over'")
    cluster.wait_for_state(job, "RUNNING")
    store.rename(aside)
    store.mkdir()
    cluster.write("go", "")
    wait_until((cluster.folder / "over").exists)

    cluster.kill("dsecctld")
    assert "as if it were not mounted" in cluster.up().stderr
    assert finding(cluster)["verdict"] == "missing"
    with pytest.raises(Unavailable, match="as if it were not mounted"):
        cluster.call(api.GC, api.Nothing())
    assert cluster.states(job) == ["RUNNING"]
    assert os.listdir(store) == []

    aside.replace(store)
    [task] = cluster.wait(job)
    assert (task["state"], task["attempts"]) == ("COMPLETED", 1)
    assert cluster.log(task).endswith("\n100000\n")
    assert cluster.output("drun --toolkit tools:latest cat /a").strip() == "hello"


def test_two_images_that_differ_by_a_file_at_the_front_take_the_room_of_one(new_cluster):
    cluster, library = new_cluster(), Path(sysconfig.get_path("stdlib"))
    skipped = shutil.ignore_patterns("*-packages", "test", "config-*")
    shutil.copytree(library, cluster.folder / "lib", ignore=skipped, ignore_dangling_symlinks=True)
    stored = []
    for name, front in (("one", []), ("two", [library / "typing.py"])):
        with tarfile.open(cluster.folder / f"{name}.tar", "w") as archive:
            for path in front:
                archive.add(path, "aaa.py")
            archive.add(cluster.folder / "lib", "usr")
        cluster.run(f"dimage import {name}.tar {name}")
        stored.append(stored_bytes(cluster))
    assert stored[0] > 2 << 20
    assert stored[0] < stored[1] < 1.1 * stored[0]

    one, two = (cluster.json(f"dimage show {name} --json") for name in ("one", "two"))
    assert one["layers"] != two["layers"]
    assert one["stored_bytes"] == pytest.approx(stored[0], rel=0.01)
    assert 0.9 * one["stored_bytes"] < one["shared_bytes"] == two["shared_bytes"]
    assert two["shared_bytes"] < two["stored_bytes"]


@pytest.mark.slow
def test_a_store_moves_under_a_running_sandbox_and_never_to_an_empty_place(new_cluster):
    cluster = new_cluster()
    cluster.run("mkdir old new; echo one >old/a; echo two >new/b; dimage pack old old")
    job = cluster.submit("--toolkit old:latest --wrap 'sleep 600'")
    cluster.wait_for_state(job, "RUNNING")
    cluster.home.config.write_text('[store]\nlocation = "moved"\n')
    assert "all daemons must change it together" in cluster.refused("dsec up")
    for daemon in ("node1", "dsecctld"):
        cluster.kill(daemon, signal.SIGTERM)
    moved = cluster.home.path / "moved"
    assert f"names are in {cluster.home.store};" in cluster.refused("dsec up")
    assert finding(cluster)["verdict"] == "invalid"
    assert not moved.exists()

    cluster.home.store.rename(moved)
    cluster.up()
    cluster.run("dimage pack new new")
    assert cluster.output("drun --toolkit new:latest cat /b").strip() == "two"
    assert cluster.states(job) == ["RUNNING"]
    assert "Missing" not in cluster.output("dimage show new")
    for chunk in moved.glob("chunks/*/*"):
        chunk.unlink()
    assert "from the store" in cluster.output("dimage show new")

    cluster.down("--force")
    cluster.home.config.write_text('[store]\nlocation = "fresh"\n')
    (cluster.home.path / "store-owner").unlink()
    cluster.up()


@pytest.mark.parametrize("way", ["auto", "unpacked"])
@pytest.mark.slow_but("auto")
def test_an_outage_uses_up_no_requeue_and_is_the_nodes_reason(new_cluster, way):
    node = f'[node]\nlayers = "{way}"\nstore_timeout_s = 1'
    cluster = new_cluster(config=f"controller.max_requeues = 0\n{node}")
    cluster.run("mkdir tools; echo hello >tools/a; dimage pack tools tools")
    aside, start = cluster.home.store.rename(cluster.home.path / "aside"), time.monotonic()
    job = cluster.submit("--toolkit tools:latest --wrap 'cat /a'")
    assert "tools" in cluster.output("dimage list")
    wait_until(lambda: cluster.tasks(job)[0]["attempts"] > 1)
    wait_until(lambda: "is away" in cluster.output("dinfo"))
    assert "is away" in (cluster.home.logs / "node1.log").read_text()
    aside.rename(cluster.home.store)
    [task] = cluster.wait(job)
    assert (task["state"], cluster.log(task)) == ("COMPLETED", "hello\n")
    assert task["attempts"] <= time.monotonic() - start + 2
    wait_until(lambda: "is away" not in cluster.output("dinfo"))
